"""Implements `shardline check` and `shardline options`, which help with writing a config.

A gate is one category of checks, such as `values` or `memory`.
"""

import textwrap
from pathlib import Path
from typing import Annotated

from rich.text import Text
from typer import Argument, BadParameter, Exit, Option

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
    file: Annotated[Path | None, Argument(help="The config to check. By default config/config.yaml.")] = None,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Report every problem in the config before any job is queued. No data and no weights are read."""
    try:
        report = check_config(load_document([*filter(None, [file]), *(configfile or [])]))
    except ConfigError as error:  # a file is not valid YAML
        report = CheckReport(error.problems, skipped={gate: ["the file cannot be read"] for gate in CHECK_CATEGORIES})
    if as_json:
        gates = {
            gate: {"state": report.state(gate), "evidence": report.evidence[gate], "not_run": report.skipped[gate]}
            for gate in CHECK_CATEGORIES
        }
        print_json({"problems": [problem.to_json() for problem in report.problems], "gates": gates})
    else:
        _print_check_report(report)
    raise Exit(bool(report.errors))


def options(
    group: Annotated[str | None, Argument(help=f"One of {', '.join(OPTION_GROUPS)}.")] = None,
    schema: Annotated[bool, Option("--schema", help="Print a JSON Schema, for editors.")] = False,
    configfile: ConfigFilesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every setting with its type, default and meaning, including the settings of your plugins."""
    if group and group not in OPTION_GROUPS:
        raise BadParameter(f"There is no group '{group}'. {did_you_mean(group, OPTION_GROUPS)}")
    import_plugins(load_partial_config(configfile or []).plugins)
    names = [group] if group else list(OPTION_GROUPS)
    groups = {name: [option for option in list_options() if option.group == name] for name in names}
    if schema or as_json:
        print_json(build_json_schema() if schema else {name: [o.to_json() for o in groups[name]] for name in names})
        return
    for name in names:
        stdout.print(f"\n{name.upper()}\n", style="bold")
        for option in groups[name]:
            default = "required" if option.field_info.is_required() else f"default {format_setting(option.default)}"
            kind = format_type(option.field_info.annotation)
            stdout.print(Text.assemble((option.key, "cyan"), f"  {kind}; {default}"))
            meaning = option.description + (f" For {', '.join(option.applies_to)}." if option.applies_to else "")
            stdout.print(textwrap.indent(textwrap.fill(meaning, min(stdout.width, 120) - 4), "    "))


def _print_check_report(report: CheckReport) -> None:
    for gate in CHECK_CATEGORIES:
        stdout.print(Text.assemble((f"{report.state(gate):<9}", STATUS_COLOURS[report.state(gate)]), gate))
        for line in [*report.skipped[gate], *report.evidence[gate]]:
            stdout.print(f"{'':<11}{line}", style="dim")
    stdout.print()
    for problem in report.problems:
        prefix = f"{problem.severity.capitalize()}: "
        stdout.print(Text.assemble((prefix, STATUS_COLOURS[problem.severity]), str(problem)))
    warnings = len(report.problems) - len(report.errors)
    stdout.print(f"{format_count(len(report.errors), 'error')}, {format_count(warnings, 'warning')}.", style="bold")
