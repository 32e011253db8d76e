"""`shardline check` and `shardline options`."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from workflow_lib.checks.report import CHECK_CATEGORIES, CheckReport
from workflow_lib.checks.run_checks import check_config
from workflow_lib.cli.common import STATUS_COLOURS, ConfigFilesOption, JsonOption, print_json, stdout
from workflow_lib.config.json_schema import build_json_schema
from workflow_lib.config.loading import load_document, load_partial_config
from workflow_lib.config.options import OPTION_GROUPS, format_type, list_options
from workflow_lib.config.problems import ConfigError
from workflow_lib.core.errors import did_you_mean
from workflow_lib.core.formatting import format_count, format_setting
from workflow_lib.core.plugins import import_plugins


def check(
    file: Annotated[Path | None, typer.Argument(help="In place of config/config.yaml.", show_default=False)] = None,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report every problem in the config, before anything queues. It reads no data and no weights."""
    try:
        verdict = check_config(load_document([*filter(None, [file]), *(configfile or [])]))
    except ConfigError as error:  # it is no YAML
        verdict = CheckReport(error.problems, skipped={gate: ["the file cannot be read"] for gate in CHECK_CATEGORIES})
    if as_json:
        gates = {
            gate: {"state": verdict.state(gate), "evidence": verdict.evidence[gate], "not_run": verdict.skipped[gate]}
            for gate in CHECK_CATEGORIES
        }
        print_json({"problems": [problem.to_json() for problem in verdict.problems], "gates": gates})
    else:
        _print_check_report(verdict)
    raise typer.Exit(bool(verdict.errors))


def options(
    group: Annotated[str | None, typer.Argument(help=f"One of {', '.join(OPTION_GROUPS)}.", show_default=False)] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print a JSON Schema, for editors.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every setting, those of your plugins too, with its type, default and meaning."""
    if group and group not in OPTION_GROUPS:
        raise typer.BadParameter(f"There is no group '{group}'. {did_you_mean(group, OPTION_GROUPS)}")
    import_plugins(load_partial_config(configfile or []).plugins)
    grouped = {
        name: [each for each in list_options() if each.group == name] for name in ([group] if group else OPTION_GROUPS)
    }
    if schema or as_json:
        print_json(
            build_json_schema() if schema else {name: [o.to_json() for o in own] for name, own in grouped.items()}
        )
        return
    for name, own in grouped.items():
        stdout.print(f"\n{name.upper()}\n", style="bold")
        for option in own:
            default = "required" if option.field_info.is_required() else f"default {format_setting(option.default)}"
            stdout.print(
                Text.assemble((option.key, "cyan"), f"  {format_type(option.field_info.annotation)}; {default}")
            )
            meaning = option.description + f" For {', '.join(option.applies_to)}." * bool(option.applies_to)
            stdout.print(textwrap.indent(textwrap.fill(meaning, min(stdout.width, 120) - 4), "    "))


def _print_check_report(verdict: CheckReport) -> None:
    for gate in CHECK_CATEGORIES:
        stdout.print(Text.assemble((f"{(state := verdict.state(gate)):<9}", STATUS_COLOURS[state]), gate))
        for line in [*verdict.skipped[gate], *verdict.evidence[gate]]:
            stdout.print(f"{'':<11}{line}", style="dim")
    stdout.print()
    for problem in verdict.problems:
        stdout.print(
            Text.assemble((f"{problem.severity.capitalize()}: ", STATUS_COLOURS[problem.severity]), str(problem))
        )
    warnings = len(verdict.problems) - len(verdict.errors)
    stdout.print(f"{format_count(len(verdict.errors), 'error')}, {format_count(warnings, 'warning')}.", style="bold")
