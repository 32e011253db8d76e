"""`shardline peek` and `shardline trial`."""

import shutil
import subprocess
from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.cli.common import ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.loading import load_config
from workflow_lib.controller.controller_job import snakemake_command
from workflow_lib.core.formatting import format_bytes, format_duration
from workflow_lib.training.attempts import TrialReport
from workflow_lib.training.peek import decode_step_samples
from workflow_lib.training.store import RunStore

TRAINED_TOKEN_STYLE = "green"
RunArgument = Annotated[str, typer.Argument(help="A run of the config.")]


def peek(
    run: RunArgument,
    step: Annotated[int, typer.Option(min=1, help="Counted from 1.")] = 1,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what the model is fed at one step, decoded from the very tokens that it trains on. Green is trained."""
    config = load_config(configfile or [])
    config.get_run(run)
    samples = decode_step_samples(RunStore.for_run(config.layout, run), step)
    if as_json:
        print_json([sample.to_json() for sample in samples])
        return
    for key, sources, (pieces, trained_text) in samples:
        stdout.print(f"{key}  {', '.join(sources)}", style="bold")
        stdout.print(
            Text.assemble(
                "  fed:      ",
                *((_indent_continuation_lines(text), TRAINED_TOKEN_STYLE * trained) for text, trained in pieces),
            )
        )
        if not (
            stdout.color_system
            and not stdout.no_color
            and "".join(trained_text.split()) == _join_trained_pieces(pieces)
        ):
            stdout.print(Text.assemble("  trained:  ", (_indent_continuation_lines(trained_text), TRAINED_TOKEN_STYLE)))


def _indent_continuation_lines(text: str) -> str:
    return text.replace("\n", "\n" + " " * 12)


def _join_trained_pieces(pieces: list[tuple[str, bool]]) -> str:
    return "".join("".join(text.split()) for text, trained in pieces if trained)


def trial(
    run: RunArgument,
    local: Annotated[bool, typer.Option("--local", help="On this machine, even where there is a cluster.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rehearse a run on a short allocation: its heaviest step, a save and a resume."""
    config = load_config(configfile or [])
    config.get_run(run)
    target = config.layout.run(run).trial_report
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
        f"  peak memory    {format_bytes(report.peak_host_bytes)} for a rank{gpu}\n"
        f"  checkpoint     {format_bytes(report.checkpoint_bytes)}, saved in {format_duration(report.save_seconds)} "
        f"and resumed in {format_duration(report.load_seconds)}\n"
        f"  projected      {report.projected_hours:.2f} hours ({format_duration(3600 * report.projected_hours)}), "
        "without saves"
    )
