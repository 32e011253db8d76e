"""`shardline check`, `shardline options` and `shardline migrate`."""

import textwrap
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.text import Text

from workflow_lib.checks.gates import check_config
from workflow_lib.checks.verdict import GATES, Verdict
from workflow_lib.cli.common import AsJson, ConfigFiles, out, print_json
from workflow_lib.config.json_schema import json_schema
from workflow_lib.config.loading import load_document, read_outline
from workflow_lib.config.options import GROUPS, all_options, type_name
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.errors import suggest
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.units import as_typed, plural

_COLOURS = {"pass": "green", "fail": "red", "not run": "yellow", "error": "bold red", "warning": "yellow"}


def check(
    file: Annotated[Path | None, typer.Argument(help="In place of config/config.yaml.", show_default=False)] = None,
    configfile: ConfigFiles = None,
    as_json: AsJson = False,
) -> None:
    """Report every problem in the config, before anything queues. It reads no data and no weights."""
    try:
        verdict = check_config(load_document([*filter(None, [file]), *(configfile or [])]))
    except ConfigError as error:  # it is no YAML
        verdict = Verdict(error.problems, not_run={gate: ["the file cannot be read"] for gate in GATES})
    if as_json:
        gates = {
            gate: {"state": verdict.state(gate), "evidence": verdict.evidence[gate], "not_run": verdict.not_run[gate]}
            for gate in GATES
        }
        print_json({"problems": [problem.to_json() for problem in verdict.problems], "gates": gates})
    else:
        _print_verdict(verdict)
    raise typer.Exit(bool(verdict.errors))


def options(
    group: Annotated[str | None, typer.Argument(help=f"One of {', '.join(GROUPS)}.", show_default=False)] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema, for editors.")] = False,
    configfile: ConfigFiles = None,
    as_json: AsJson = False,
) -> None:
    """List every setting, those of your plugins too, with its type, default and meaning."""
    if group and group not in GROUPS:
        raise typer.BadParameter(f"There is no group '{group}'. {suggest(group, GROUPS)}")
    import_plugins(read_outline(configfile or []).plugins)
    grouped = {name: [each for each in all_options() if each.group == name] for name in ([group] if group else GROUPS)}
    if schema or as_json:
        print_json(json_schema() if schema else {name: [o.to_json() for o in own] for name, own in grouped.items()})
        return
    for name, own in grouped.items():
        out.print(f"\n{name.upper()}\n", style="bold")
        for option in own:
            default = "required" if option.info.is_required() else f"default {as_typed(option.default)}"
            out.print(Text.assemble((option.key, "cyan"), f"  {type_name(option.info.annotation)}; {default}"))
            meaning = option.meaning + f" For {', '.join(option.owners)}." * bool(option.owners)
            out.print(textwrap.indent(textwrap.fill(meaning, min(out.width, 120) - 4), "    "))


def migrate(
    source: Annotated[Path, typer.Argument(help="A launch script, or another tool's YAML or JSON.")],
    folder: Annotated[Path, typer.Option("--out", metavar="DIR", help="Gets config.yaml and the two reports.")],
    model: Annotated[str | None, typer.Option(help="A folder or hub name, in place of the source's.")] = None,
    dataset: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="The data. NAME is a dataset's or a split's.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="The task's kind, where the source does not say.")] = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="The GPUs it ran on, where the source does not say.")] = None,
    changes: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of the run: parallel.device=cpu.")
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
    as_json: AsJson = False,
) -> None:
    """Convert another tool's config, and account for each of its settings. A script is parsed, never run."""
    from workflow_lib.migrate.migration import migrate_source
    from workflow_lib.migrate.request import Request

    target = (model_id, dataset_type, plugin or [], collator)
    request = Request.of(source, model, dataset or [], task, ranks, changes or [], run, to == "mindspeed", *target)
    result = migrate_source(request, folder, force)
    if as_json:
        gates = {gate.name: gate.state for gate in result.gates}
        print_json(
            {"files": list(map(str, result.files)), "settings": [r._asdict() for r in result.rows], "gates": gates}
        )
    else:
        counts = [f"{sum(row.status == each for row in result.rows)} {each}" for each in ("mapped", "not needed")]
        unsupported = [row for row in result.rows if row.status == "unsupported"]
        out.print(f"Read {source} as {result.kind}. Settings: {', '.join(counts)}, {len(unsupported)} unsupported.")
        for row in unsupported:
            out.print(f"  {row.name}: {row.why}", style="yellow")
        for assumption in result.assumptions:
            out.print(f"Note: {assumption}.", style="yellow")
        for gate in result.gates:
            out.print(Text.assemble((f"{gate.state:<9}", _COLOURS[gate.state]), gate.name))
            for line in gate.problems:
                out.print(f"{'':<11}{line}")
        out.print(f"Wrote {', '.join(map(str, result.files))}.")
    raise typer.Exit(any(gate.state == "fail" for gate in result.gates))


def _print_verdict(verdict: Verdict) -> None:
    for gate in GATES:
        out.print(Text.assemble((f"{(state := verdict.state(gate)):<9}", _COLOURS[state]), gate))
        for line in [*verdict.not_run[gate], *verdict.evidence[gate]]:
            out.print(f"{'':<11}{line}", style="dim")
    out.print()
    for problem in verdict.problems:
        out.print(Text.assemble((f"{problem.severity.capitalize()}: ", _COLOURS[problem.severity]), str(problem)))
    warnings = len(verdict.problems) - len(verdict.errors)
    out.print(f"{plural(len(verdict.errors), 'error')}, {plural(warnings, 'warning')}.", style="bold")
