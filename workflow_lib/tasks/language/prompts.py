"""Fills prompt templates.

`{field}` is a record's field, and `{field:, }` joins a list with what follows the colon.
"""

from collections.abc import Iterator
from string import Formatter
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from workflow_lib.core.content import Example
from workflow_lib.core.errors import ShardlineError, did_you_mean


class PromptPart(NamedTuple):
    """A piece of a filled prompt: literal text of the template, or the value of a field, which may be a joined list."""

    text: str
    is_field: bool = False
    """Whether the text is a field's value, which may be truncated, and not the template's literal text."""
    is_list: bool = False
    """Whether the field is a list that was joined. Truncation then drops its beginning, and not its end."""


def _validate_template(template: str) -> str:
    if not template_fields(template):
        raise ValueError("names no field. Write one in braces, as in 'summarize: {text}'")
    return template


PromptTemplate = Annotated[str, AfterValidator(_validate_template)]
"""The type of a `prompt` setting: a format string that names at least one field."""


def template_fields(template: str) -> list[str]:
    """Returns the names of the fields in a template, in lower case, in order and without repeats."""
    return list(dict.fromkeys(name.strip().lower() for _, name, _, _ in Formatter().parse(template) if name))


def fill_template(template: str | None, example: Example, location: str) -> Iterator[PromptPart]:
    """Yields the parts of the prompt for an example. `location` names the example in error messages.

    With no template, the example must have a single input, which is the whole prompt. A list whose field names no
    separator is joined with newlines.
    """
    if template is None and len(example.inputs) > 1:
        suggestion = " ".join(f"{name}: {{{name}}}" for name in example.inputs)
        raise ShardlineError(f"{location} has several inputs. Join them in the task, as in `prompt: '{suggestion}'`.")
    parts = Formatter().parse(template) if template else [("", next(iter(example.inputs)), "", None)]
    for literal, name, separator, _ in parts:
        yield PromptPart(literal)
        if name:
            if (value := example.inputs.get(name.strip().lower())) is None:
                hint = did_you_mean(name, example.inputs)
                raise ShardlineError(f"{location} has no `{name}`, which task.prompt names. {hint}")
            text = value if isinstance(value, str) else (separator or "\n").join(value)
            yield PromptPart(text, is_field=True, is_list=not isinstance(value, str))
