"""`shardline check` and `shardline options`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.checks.gates import check_config
from workflow_lib.checks.verdict import GATES, Verdict
from workflow_lib.cli.common import VERDICT_COLOURS, AsJson, ConfigFiles, out, print_json
from workflow_lib.config.json_schema import json_schema
from workflow_lib.config.loading import load_document, read_outline
from workflow_lib.config.options import GROUPS, all_options, type_name
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.errors import suggest
from workflow_lib.core.plugins import import_plugins
from workflow_lib.core.units import as_typed, plural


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


def _print_verdict(verdict: Verdict) -> None:
    for gate in GATES:
        out.print(Text.assemble((f"{(state := verdict.state(gate)):<9}", VERDICT_COLOURS[state]), gate))
        for line in [*verdict.not_run[gate], *verdict.evidence[gate]]:
            out.print(f"{'':<11}{line}", style="dim")
    out.print()
    for problem in verdict.problems:
        out.print(
            Text.assemble((f"{problem.severity.capitalize()}: ", VERDICT_COLOURS[problem.severity]), str(problem))
        )
    warnings = len(verdict.problems) - len(verdict.errors)
    out.print(f"{plural(len(verdict.errors), 'error')}, {plural(warnings, 'warning')}.", style="bold")
