"""`shardline migrate`."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.text import Text

from workflow_lib.cli.common import STATUS_COLOURS, JsonOption, print_json, stdout


def migrate(
    source: Annotated[Path, typer.Argument(help="A launch script, or another tool's YAML or JSON.")],
    folder: Annotated[Path, typer.Option("--stdout", metavar="DIR", help="Gets config.yaml and the two reports.")],
    model: Annotated[str | None, typer.Option(help="A folder or hub name, in place of the source's.")] = None,
    dataset: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="The data. NAME is a dataset's or a split's.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The task's kind, where the source does not say.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="The GPUs it ran on, where the source does not say.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of the run: parallel.device=cpu.")
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="SETTING", help="Accept that an unsupported setting is lost. `*` matches any text."),
    ] = None,
    to: Annotated[Literal["shardline", "mindspeed"], typer.Option(help="The tool to write for.")] = "shardline",
    run: Annotated[str | None, typer.Option(help="Which run, where the source is a Shardline config.")] = None,
    model_id: Annotated[str | None, typer.Option(help="For MindSpeed: the registered model.")] = None,
    dataset_type: Annotated[str | None, typer.Option(help="For MindSpeed: the registered dataset.")] = None,
    plugin: Annotated[
        list[str] | None, typer.Option(help="For MindSpeed: the model's package, and the data's.")
    ] = None,
    collator: Annotated[str | None, typer.Option(help="For MindSpeed. By default the model's id.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the files in DIR.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert another tool's config, and account for each of its settings. A script is parsed, never run."""
    from workflow_lib.migrate.migration import migrate_source
    from workflow_lib.migrate.request import MigrationRequest

    request = MigrationRequest.from_cli(
        source,
        dataset or [],
        changes or [],
        model=model,
        task=task,
        ranks=ranks,
        run=run,
        to_mindspeed=to == "mindspeed",
        model_id=model_id,
        dataset_type=dataset_type,
        plugins=plugin or [],
        collator=collator,
        without=without or [],
    )
    result = migrate_source(request, folder, force)
    if as_json:
        gates = {gate.name: gate.state for gate in result.gates}
        print_json(
            {"files": list(map(str, result.files)), "settings": [r._asdict() for r in result.rows], "gates": gates}
        )
    else:
        counts = [f"{sum(row.status == each for row in result.rows)} {each}" for each in ("mapped", "not needed")]
        unsupported = [row for row in result.rows if row.status == "unsupported"]
        stdout.print(
            f"Read {source} as {result.source_kind}. Settings: {', '.join(counts)}, {len(unsupported)} unsupported."
        )
        for row in unsupported:
            stdout.print(f"  {row.name}: {row.why}", style="yellow")
        for assumption in result.assumptions:
            stdout.print(f"Note: {assumption}.", style="yellow")
        for gate in result.gates:
            stdout.print(Text.assemble((f"{gate.state:<9}", STATUS_COLOURS[gate.state]), gate.name))
            for line in gate.problems:
                stdout.print(f"{'':<11}{line}")
        stdout.print(f"Wrote {', '.join(map(str, result.files))}.")
    raise typer.Exit(any(gate.state == "fail" for gate in result.gates))
