"""Builds the config's JSON Schema for editors. Pydantic's schema would refuse the short forms that are valid here."""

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
    """Returns the schema of a config file. No key is required, since a config may be merged from several files."""
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Shardline config"}
    return {**header, **_settings_schema(Config)}


def _settings_schema(block: type[Settings]) -> JsonSchema:
    validators = block.__pydantic_decorators__.field_validators.values()
    # A field with a "before" validator accepts more than its annotation says.
    lenient = {name for validator in validators if validator.info.mode == "before" for name in validator.info.fields}
    properties = {name: _field_schema(info, name in lenient) for name, info in user_fields(block).items()}
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _registry_schema(block: type[Settings]) -> JsonSchema:
    """Returns a schema with one `if`/`then` case for each registered format, task or engine."""
    registry, cases = REGISTRIES[block], []
    key, entries = registry.key, registry.entries()
    for name in sorted(entries):
        condition = {"properties": {key: {"const": name}}, "required": [] if name == registry.default else [key]}
        cases.append({"if": condition, "then": _settings_schema(entries[name])})
    return {"type": ["object", "null"], "properties": {key: {"enum": sorted(entries)}}, "allOf": cases}


def _field_schema(info: FieldInfo, is_lenient: bool) -> JsonSchema:
    schema = {} if is_lenient else _annotated_schema(info.annotation, info.metadata)
    if isinstance(info.default, bool | int | float | str):
        schema |= {"default": info.default}
    return schema | ({"description": " ".join(info.description.split())} if info.description else {})


def _annotated_schema(annotation: Any, metadata: Any) -> JsonSchema:
    schema = _type_schema(annotation)
    holds_blocks = "properties" in schema or "properties" in schema.get("additionalProperties", {})
    if any(isinstance(item, BeforeValidator) for item in metadata):
        return schema if holds_blocks else {}
    rules = [rule for item in metadata for rule in getattr(item, "metadata", [item])]
    return schema | {name: getattr(rule, key) for rule in rules for key, name in _BOUNDS.items() if hasattr(rule, key)}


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
        values = {} if parts[1] is MixtureEntry else _type_schema(parts[1])
        return {"type": ["object", "null"], "additionalProperties": values}
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return _registry_schema(annotation) if annotation in REGISTRIES else _settings_schema(annotation)
    return {"type": _TYPES[annotation]} if annotation in _TYPES else {}
