"""`shardline peek` and `shardline trial`."""

import shutil
import subprocess
from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.cli.common import AsJson, ConfigFiles, out, print_json
from workflow_lib.config.loading import load_config
from workflow_lib.controller.relay import snakemake_command
from workflow_lib.core.units import human_bytes, human_seconds
from workflow_lib.training.attempts import TrialReport
from workflow_lib.training.peek import peek_step
from workflow_lib.training.store import Store

TRAINED = "green"
Run = Annotated[str, typer.Argument(help="A run of the config.")]


def peek(
    run: Run,
    step: Annotated[int, typer.Option(min=1, help="Counted from 1.")] = 1,
    configfile: ConfigFiles = None,
    as_json: AsJson = False,
) -> None:
    """Show what the model is fed at one step, decoded from the very tokens that it trains on. Green is trained."""
    config = load_config(configfile or [])
    config.run(run)
    samples = peek_step(Store.of_run(config.layout, run), step)
    if as_json:
        print_json([sample.to_json() for sample in samples])
        return
    for key, sources, (pieces, trained_text) in samples:
        out.print(f"{key}  {', '.join(sources)}", style="bold")
        out.print(Text.assemble("  fed:      ", *((_indented(text), TRAINED * trained) for text, trained in pieces)))
        if not (out.color_system and not out.no_color and "".join(trained_text.split()) == _coloured(pieces)):
            out.print(Text.assemble("  trained:  ", (_indented(trained_text), TRAINED)))


def _indented(text: str) -> str:
    return text.replace("\n", "\n" + " " * 12)


def _coloured(pieces: list[tuple[str, bool]]) -> str:
    return "".join("".join(text.split()) for text, trained in pieces if trained)


def trial(
    run: Run,
    local: Annotated[bool, typer.Option("--local", help="On this machine, even where there is a cluster.")] = False,
    configfile: ConfigFiles = None,
    as_json: AsJson = False,
) -> None:
    """Rehearse a run on a short allocation: its heaviest step, a save and a resume."""
    config = load_config(configfile or [])
    config.run(run)
    target = config.layout.run(run).trial
    where = ["--cores", "all"] if local or not shutil.which("sbatch") else ["--profile", "slurm"]
    files = ["--configfile", *map(str, configfile)] if configfile else []
    if subprocess.run(snakemake_command([str(target), "--force", *where, *files]), stdout=2).returncode:
        raise typer.Exit(1)

    report = TrialReport.read(target)
    if as_json:
        print_json(report.model_dump(mode="json"))
        return
    gpu = f", {human_bytes(report.peak_gpu_bytes)} on its GPU" if report.peak_gpu_bytes else ""
    out.print(
        f"\nThe trial of {run} passed.\n"
        f"  heaviest step  {report.heaviest_step:,} of {report.steps:,}: {report.heaviest_step_tokens:,} tokens "
        f"in {human_seconds(report.heaviest_step_seconds)}\n"
        f"  peak memory    {human_bytes(report.peak_host_bytes)} for a rank{gpu}\n"
        f"  checkpoint     {human_bytes(report.checkpoint_bytes)}, saved in {human_seconds(report.save_seconds)} "
        f"and resumed in {human_seconds(report.load_seconds)}\n"
        f"  projected      {report.projected_hours:.2f} hours ({human_seconds(3600 * report.projected_hours)}), "
        "without saves"
    )
