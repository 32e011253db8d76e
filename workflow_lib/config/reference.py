"""Prints docs/reference/configuration.md, generated from the settings classes. `make docs` runs this module."""

import json

from workflow_lib.config.options import ConfigOption, list_options, literal_choices

INTRODUCTION = """\
# Configuration

Shardline reads `config/config.yaml`. Files given with `--configfile` replace it, and are merged in order;
`snakemake --config results=other` sets a top-level key. Paths are relative to the working directory.
An unknown or repeated key is an error. Scalars follow YAML 1.2, so `1e-4` is a number and `off` is a word.

`make docs` generates this page. [`shardline check`](../guides/troubleshooting.md#checking-a-config) finds mistakes.
"""
"""The Markdown that precedes the tables."""


def render_reference() -> str:
    """Returns the Markdown page, with a table of the built-in settings for each config block."""
    tables: dict[tuple[str, str], list[ConfigOption]] = {}
    for option in list_options():
        if option.is_built_in:
            heading = f"## `{option.block}`" if option.block else "## Top level"
            owners = ", ".join(f"`{owner}`" for owner in option.applies_to)
            tables.setdefault((option.block, f"### With {owners}" if owners else heading), []).append(option)
    return "\n".join([INTRODUCTION, *(_render_table(heading, options) for (_, heading), options in tables.items())])


def _render_table(heading: str, options: list[ConfigOption]) -> str:
    rows = [f"| `{option.name}` | {_format_default(option)} | {_format_description(option)} |" for option in options]
    return "\n".join([heading, "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def _format_default(option: ConfigOption) -> str:
    if option.field_info.is_required():
        return "required"
    value = option.default
    return "" if value in (None, [], {}) else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_description(option: ConfigOption) -> str:
    listed = [f"`{choice}`" for choice in literal_choices(option.field_info.annotation)]
    return f"{option.description} One of {', '.join(listed)}." if len(listed) > 1 else option.description


if __name__ == "__main__":
    print(render_reference(), end="")
