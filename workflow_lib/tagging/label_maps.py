"""Defines the setting that renames or drops entity types, which datasets and the `ner` task both have."""

from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from workflow_lib.tagging.schemes import OUTSIDE_TAG, is_tag


def _check_label_map(label_map: dict[str, str | None]) -> dict[str, str | None]:
    for name in filter(None, [*label_map, *label_map.values()]):
        if name == OUTSIDE_TAG:
            raise ValueError("names the type O, which means none. To drop a type, map it to null")
        if is_tag(name):
            raise ValueError(f"has the tag {name}. Name the type alone: {name[2:]}")
    return label_map


_TypeName = Annotated[str, StringConstraints(min_length=1, strip_whitespace=True)]
LabelMapSetting = Annotated[dict[_TypeName, _TypeName | None], AfterValidator(_check_label_map)]
"""A pydantic field type that gives entity types new names, or None to drop them."""
