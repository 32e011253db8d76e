"""Prompt templates: `{field}` is a record's field, and `{field:, }` a list joined by what follows the colon."""

from collections.abc import Iterator
from string import Formatter
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from workflow_lib.core.content import Example
from workflow_lib.core.errors import ShardlineError, did_you_mean


class PromptPart(NamedTuple):
    text: str
    is_field: bool = False
    is_list: bool = False


def _validate_template(template: str) -> str:
    if not template_fields(template):
        raise ValueError("names no field. Write one in braces, as in 'summarize: {text}'")
    return template


PromptTemplate = Annotated[str, AfterValidator(_validate_template)]


def template_fields(template: str) -> list[str]:
    return list(dict.fromkeys(name.strip().lower() for _, name, _, _ in Formatter().parse(template) if name))


def fill_template(template: str | None, example: Example, location: str) -> Iterator[PromptPart]:
    """With no template, a record must have a single input."""
    if template is None and len(example.inputs) > 1:
        offer = " ".join(f"{name}: {{{name}}}" for name in example.inputs)
        raise ShardlineError(
            f"{location} has several inputs. Say how to join them in the task, as in `prompt: '{offer}'`."
        )
    parts = Formatter().parse(template) if template else [("", next(iter(example.inputs)), "", None)]
    for literal, name, separator, _ in parts:
        yield PromptPart(literal)
        if name:
            if (value := example.inputs.get(name.strip().lower())) is None:
                raise ShardlineError(
                    f"{location} has no `{name}`, which task.prompt names. {did_you_mean(name, example.inputs)}"
                )
            yield (
                PromptPart(value, True)
                if isinstance(value, str)
                else PromptPart((separator or "\n").join(value), True, True)
            )
