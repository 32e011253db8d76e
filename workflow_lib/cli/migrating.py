"""Implements `shardline migrate`, which converts configs between Shardline and other tools.

A gate is one category of checks on the result. If any gate fails, the files are still written, with exit status 1.
"""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

from rich.text import Text
from typer import Argument, Exit, Option

from workflow_lib.cli.common import STATUS_COLOURS, JsonOption, print_json, stdout


def migrate(
    source: Annotated[Path, Argument(help="A launch script, or another tool's YAML or JSON.")],
    folder: Annotated[Path, Option("--out", metavar="DIR", help="The folder for config.yaml and the two reports.")],
    model: Annotated[str | None, Option(help="A folder or hub name to use instead of the source's model.")] = None,
    dataset: Annotated[list[str] | None, Option(metavar="[NAME=]PATH", help="A dataset's or split's files.")] = None,
    task: Annotated[str | None, Option(help="The task's kind, where the source does not say.")] = None,
    ranks: Annotated[int | None, Option(min=1, help="The number of GPUs, where the source does not say.")] = None,
    changes: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set a key of the run.")] = None,
    without: Annotated[list[str] | None, Option(metavar="SETTING", help="Accept the loss of this setting.")] = None,
    to: Annotated[Literal["shardline", "mindspeed"], Option(help="The tool to write for.")] = "shardline",
    run: Annotated[str | None, Option(help="Which run, where the source is a Shardline config.")] = None,
    model_id: Annotated[str | None, Option(help="For MindSpeed: the registered model.")] = None,
    dataset_type: Annotated[str | None, Option(help="For MindSpeed: the registered dataset.")] = None,
    plugin: Annotated[list[str] | None, Option(help="For MindSpeed: the model's and the data's packages.")] = None,
    collator: Annotated[str | None, Option(help="For MindSpeed: the collator. By default the model's id.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the files in DIR.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Convert another tool's config, and account for each of its settings. A script is parsed, never run.

    --set takes a dotted key, as in parallel.device=cpu. --without names an unsupported setting; `*` matches any text.
    """
    from workflow_lib.migrate.migration import migrate_source
    from workflow_lib.migrate.request import MigrationRequest

    general = {"model": model, "task": task, "ranks": ranks, "run": run, "without": without or []}
    mindspeed = {"model_id": model_id, "dataset_type": dataset_type, "plugins": plugin or [], "collator": collator}
    fields: dict[str, Any] = {**general, **mindspeed, "to_mindspeed": to == "mindspeed"}
    request = MigrationRequest.from_cli(source, dataset or [], changes or [], **fields)
    result = migrate_source(request, folder, force)
    files = list(map(str, result.files))
    if as_json:
        gates = {gate.name: gate.state for gate in result.gates}
        print_json({"files": files, "settings": [row._asdict() for row in result.rows], "gates": gates})
    else:
        statuses = Counter[str](row.status for row in result.rows)
        counts = ", ".join(f"{statuses[name]} {name}" for name in ("mapped", "not needed", "unsupported"))
        stdout.print(f"Read {source} as {result.source_kind}. Settings: {counts}.")
        for row in (row for row in result.rows if row.status == "unsupported"):
            stdout.print(f"  {row.name}: {row.why}", style="yellow")
        for assumption in result.assumptions:
            stdout.print(f"Note: {assumption}.", style="yellow")
        for gate in result.gates:
            stdout.print(Text.assemble((f"{gate.state:<9}", STATUS_COLOURS[gate.state]), gate.name))
            for line in gate.problems:
                stdout.print(f"{'':<11}{line}")
        stdout.print(f"Wrote {', '.join(files)}.")
    raise Exit(any(gate.state == "fail" for gate in result.gates))
