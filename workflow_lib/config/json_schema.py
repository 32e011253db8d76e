"""A JSON Schema for editors. Pydantic's own would refuse the short forms that the validators accept."""

from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BeforeValidator
from pydantic.fields import FieldInfo

from workflow_lib.batching.mixing import MixtureEntry
from workflow_lib.config.options import REGISTRIES, user_fields
from workflow_lib.config.schema import Config
from workflow_lib.core.settings import Settings

JsonSchema = dict[str, Any]
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


def build_json_schema() -> JsonSchema:
    """It requires no key, since a config may be merged from several files."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Shardline config",
        **_settings_schema(Config),
    }


def _settings_schema(block: type[Settings]) -> JsonSchema:
    validators = block.__pydantic_decorators__.field_validators.values()
    lenient = {name for each in validators if each.info.mode == "before" for name in each.info.fields}
    properties = {name: _field_schema(info, name in lenient) for name, info in user_fields(block).items()}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _registry_schema(block: type[Settings]) -> JsonSchema:
    key, entries = (registry := REGISTRIES[block]).key, registry.entries()
    cases = [
        {
            "if": {"properties": {key: {"const": name}}, "required": [key] * (name != registry.default)},
            "then": _settings_schema(entry),
        }
        for name, entry in sorted(entries.items())
    ]
    return {"type": ["object", "null"], "properties": {key: {"enum": sorted(entries)}}, "allOf": cases}


def _field_schema(info: FieldInfo, is_lenient: bool) -> JsonSchema:
    schema = {} if is_lenient else _annotated_schema(info.annotation, info.metadata)
    if isinstance(info.default, bool | int | float | str):
        schema |= {"default": info.default}
    return schema | ({"description": " ".join(info.description.split())} if info.description else {})


def _annotated_schema(annotation: Any, metadata: Any) -> JsonSchema:
    schema = _type_schema(annotation)
    holds_blocks = "properties" in schema or "properties" in schema.get("additionalProperties", {})
    if any(isinstance(each, BeforeValidator) for each in metadata):
        return schema if holds_blocks else {}
    constraints = [inner for each in metadata for inner in getattr(each, "metadata", [each])]
    return schema | {
        name: getattr(each, key) for each in constraints for key, name in _BOUNDS.items() if hasattr(each, key)
    }


def _type_schema(annotation: Any) -> JsonSchema:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _annotated_schema(parts[0], parts[1:])
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (Union, UnionType):
        return {"anyOf": list(map(_type_schema, parts))}
    if origin in (list, tuple):
        return {"type": "array", "items": _type_schema(parts[0])}
    if origin is dict:
        return {
            "type": ["object", "null"],
            "additionalProperties": {} if parts[1] is MixtureEntry else _type_schema(parts[1]),
        }
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return _registry_schema(annotation) if annotation in REGISTRIES else _settings_schema(annotation)
    return {"type": _TYPES[annotation]} if annotation in _TYPES else {}
