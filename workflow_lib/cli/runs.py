"""Implements `shardline peek` and `shardline trial`, which try out a run before it is trained."""

import re
import shutil
import subprocess
from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.loading import load_config
from workflow_lib.controller.controller_job import snakemake_command
from workflow_lib.core.formatting import format_bytes, format_duration
from workflow_lib.training.attempts import StepProfile, TrialReport
from workflow_lib.training.peek import decode_step_samples
from workflow_lib.training.store import RunStore

TRAINED_TOKEN_STYLE = "green"
"""The Rich style in which `peek` shows the tokens that count in the loss."""
RunArgument = Annotated[str, typer.Argument(help="A run of the config.")]


def peek(
    run: RunArgument,
    step: Annotated[int, typer.Option(min=1, help="The step to show, counted from 1.")] = 1,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show one step's samples, decoded from the tokens that the model trains on. Tokens in the loss are green."""
    config = load_config(configfile or [])
    config.get_run(run)  # refuses an unknown run
    samples = decode_step_samples(RunStore.for_run(config.layout, run), step)
    if as_json:
        print_json([sample.to_json() for sample in samples])
        return
    for key, sources, (segments, trained_text) in samples:
        stdout.print(f"{key}  {', '.join(sources)}", style="bold")
        fed = ((_indent_continuation_lines(text), TRAINED_TOKEN_STYLE if trained else "") for text, trained in segments)
        stdout.print(Text.assemble("  fed:      ", *fed))
        # The second line is needed only if the colour does not already show the trained text.
        coloured = "".join(text for text, trained in segments if trained)
        if not stdout.color_system or stdout.no_color or "".join(trained_text.split()) != "".join(coloured.split()):
            stdout.print(Text.assemble("  trained:  ", (_indent_continuation_lines(trained_text), TRAINED_TOKEN_STYLE)))


def _indent_continuation_lines(text: str) -> str:
    return text.replace("\n", "\n" + " " * 12)


def trial(
    run: RunArgument,
    local: Annotated[bool, typer.Option("--local", help="Run on this machine, even if there is a cluster.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also show where a step's time goes, and write a trace.")
    ] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rehearse a run on a short allocation: its heaviest step, a save and a resume."""
    config = load_config(configfile or [])
    config.get_run(run)  # refuses an unknown run
    run_files = config.layout.run(run)
    target = run_files.profile_report if profile else run_files.trial_report
    where = ["--cores", "all"] if local or not shutil.which("sbatch") else ["--profile", "slurm"]
    files = ["--configfile", *map(str, configfile)] if configfile else []
    if subprocess.run(snakemake_command([str(target), "--force", *where, *files]), stdout=2).returncode:
        raise typer.Exit(1)

    report = TrialReport.read(target)
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    gpu = f", {format_bytes(report.peak_gpu_bytes)} on its GPU" if report.peak_gpu_bytes else ""
    stdout.print(
        f"\nThe trial of {run} passed.\n"
        f"  heaviest step  {report.heaviest_step:,} of {report.steps:,}: {report.heaviest_step_tokens:,} tokens "
        f"in {format_duration(report.heaviest_step_seconds)}\n"
        f"  ordinary steps {report.tokens_per_second:,.0f} tokens/s, an MFU of {report.mfu:.1%}\n"
        f"  peak memory    {format_bytes(report.peak_host_bytes)} for a rank{gpu}\n"
        f"  checkpoint     {format_bytes(report.checkpoint_bytes)}, saved in {format_duration(report.save_seconds)} "
        f"and resumed in {format_duration(report.load_seconds)}\n"
        f"  projected      {report.projected_hours:.2f} hours ({format_duration(3600 * report.projected_hours)}), "
        "without saves"
    )
    if report.profile:
        _print_profile(report.profile)
        stdout.print(f"\nThe trace is {run_files.trace}. Perfetto and chrome://tracing open it.", markup=False)


def _shorten_kernel_name(name: str) -> str:
    """Leaves out the namespaces of a GPU kernel's name, whose template arguments tell what it computes."""
    return re.sub(r"^void |at::native::|\(anonymous namespace\)::|at::|c10::|std::", "", name)[:100]


def _print_profile(profile: StepProfile) -> None:
    stdout.print(f"\nUnder the profiler, step {profile.step:,} took {1000 * profile.seconds:,.1f} ms on rank 0.")
    for title, times in (("phase", profile.phases), ("kind", profile.kinds), ("operator", profile.operators)):
        stdout.print(f"\n  By {title}")
        for name, seconds in times.items():
            label = _shorten_kernel_name(name)
            stdout.print(
                f"  {seconds / profile.seconds:6.1%} {1000 * seconds:10,.1f} ms  {label}",
                markup=False,
            )
