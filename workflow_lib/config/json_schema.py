"""A JSON Schema for editors. Pydantic's own would refuse the short forms that the validators accept."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from workflow_lib.batching.mixing import Portion
from workflow_lib.config.options import REGISTRIES, written_fields
from workflow_lib.config.schema import Config
from workflow_lib.core.settings import Settings

Schema = dict[str, Any]
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def json_schema() -> Schema:
    """It requires no key, since a config may be merged from several files."""
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Shardline config", **_block(Config)}


def _block(block: type[Settings]) -> Schema:
    validators = block.__pydantic_decorators__.field_validators.values()
    lenient = {name for each in validators if each.info.mode == "before" for name in each.info.fields}
    properties = {name: _field(info, name in lenient) for name, info in written_fields(block).items()}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _registered(block: type[Settings]) -> Schema:
    key, entries = (registry := REGISTRIES[block]).key, registry.entries()
    cases = [
        {
            "if": {"properties": {key: {"const": name}}, "required": [key] * (name != registry.default)},
            "then": _block(entry),
        }
        for name, entry in sorted(entries.items())
    ]
    return {"type": ["object", "null"], "properties": {key: {"enum": sorted(entries)}}, "allOf": cases}


def _field(info: FieldInfo, is_lenient: bool) -> Schema:
    schema = {} if is_lenient else _annotated(info.annotation, info.metadata)
    if isinstance(info.default, bool | int | float | str):
        schema |= {"default": info.default}
    return schema | ({"description": " ".join(info.description.split())} if info.description else {})


def _annotated(annotation: Any, metadata: Any) -> Schema:
    schema = _of(annotation)
    holds_blocks = "properties" in schema or "properties" in schema.get("additionalProperties", {})
    if any(isinstance(each, BeforeValidator) for each in metadata):
        return schema if holds_blocks else {}
    constraints = [inner for each in metadata for inner in getattr(each, "metadata", [each])]
    return schema | {
        name: getattr(each, key) for each in constraints for key, name in _BOUNDS.items() if hasattr(each, key)
    }


def _of(annotation: Any) -> Schema:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _annotated(parts[0], parts[1:])
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (Union, UnionType):
        return {"anyOf": list(map(_of, parts))}
    if origin in (list, tuple):
        return {"type": "array", "items": _of(parts[0])}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": {} if parts[1] is Portion else _of(parts[1])}
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return _registered(annotation) if annotation in REGISTRIES else _block(annotation)
    return {"type": _TYPES[annotation]} if annotation in _TYPES else {}
