"""JSON Schemas for editors, generated from the models that the loader fills."""

from typing import Any

from msgspec import inspect, structs

from h2scope import builtin  # noqa: F401  (the systems add their faults)
from h2scope.config.fields import type_of, unwrap
from h2scope.config.model import Config
from h2scope.rules import model
from h2scope.rules.faults.base import FAULTS, MOMENTS, TIMED_MOMENTS, BaseFault
from h2scope.rules.faults.messages import Set
from h2scope.state.units import Duration

Schema = dict[str, Any]
_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_SCALAR: Schema = {"type": ["string", "number", "boolean"]}


def rule_file_schema() -> Schema:
    definitions = {name: _fault(fault) for name, fault in FAULTS.items()}
    return {"$schema": _DIALECT, "title": "h2scope rule file", **_of(type_of(model.RuleFile)), "$defs": definitions}


def config_schema() -> Schema:
    return {"$schema": _DIALECT, "title": "h2scope config file", **_of(type_of(Config))}


def _of(annotated: inspect.Type) -> Schema:
    kind, extra, nullable = unwrap(annotated)
    schema = dict(extra["schema"]) if "schema" in extra else _of_bare(kind)
    if nullable:
        schema = {"anyOf": [schema, {"type": "null"}]}
    return schema | ({"description": extra["description"]} if "description" in extra else {})


def _of_bare(kind: inspect.Type) -> Schema:
    if isinstance(kind, inspect.StructType):
        return _of_struct(kind)
    if isinstance(kind, inspect.ListType):
        return _one_or_many(_of(kind.item_type))
    if isinstance(kind, inspect.DictType):
        return {"type": "object", "additionalProperties": _SCALAR}
    if isinstance(kind, inspect.LiteralType):
        return {"enum": list(kind.values)}
    if isinstance(kind, inspect.IntType):
        bounds = {"minimum": kind.ge, "maximum": kind.le}
        return {"type": "integer"} | {key: bound for key, bound in bounds.items() if bound is not None}
    return {"type": "boolean"} if isinstance(kind, inspect.BoolType) else _SCALAR


def _of_struct(kind: inspect.StructType) -> Schema:
    duration = _of(type_of(Duration))
    if kind.cls is model.Moment:
        plain = [moment for moment in MOMENTS if moment not in TIMED_MOMENTS]
        return {"anyOf": [{"enum": plain}, _one_key(dict.fromkeys(TIMED_MOMENTS, duration))]}
    if kind.cls is model.After:
        a_rule = {"type": "object", "properties": {"rule": _SCALAR, "delay": duration}, "required": ["rule"]}
        return {"anyOf": [duration, a_rule | {"additionalProperties": False}, _one_key({"traffic": duration})]}
    if kind.cls is BaseFault:
        return _faults(list(FAULTS))
    schema: Schema = {
        "type": "object",
        "properties": {field.encode_name: _of(field.type) for field in kind.fields},
        "required": [field.encode_name for field in kind.fields if field.required],
        "additionalProperties": False,
    }
    if kind.cls is model.RuleSpec:
        schema["allOf"] = [_faults_allowed_at(moment) for moment in MOMENTS]
    return schema


def _fault(fault: type[BaseFault]) -> Schema:
    arguments: Schema = {"type": "object", "minProperties": 1} if fault is Set else _of(type_of(fault))
    if not _needs_arguments(fault):
        arguments["type"] = ["object", "null"]
    if fault.main_argument:
        arguments = {"anyOf": [arguments, arguments["properties"][fault.main_argument]]}
    return arguments | {"description": fault.__doc__}


def _faults(names: list[str]) -> Schema:
    bare = [name for name in names if not _needs_arguments(FAULTS[name])]
    return {"anyOf": [{"enum": bare}, _one_key({name: {"$ref": f"#/$defs/{name}"} for name in names})]}


def _faults_allowed_at(moment: str) -> Schema:
    names = [name for name, fault in FAULTS.items() if moment in fault.moments]
    is_moment = {"type": "object", "required": [moment]} if moment in TIMED_MOMENTS else {"const": moment}
    return {
        "if": {"properties": {"at": is_moment}, "required": [] if moment == "request" else ["at"]},
        "then": {"properties": {"do": _one_or_many(_faults(names))}},
    }


def _needs_arguments(fault: type[BaseFault]) -> bool:
    return any(field.required for field in structs.fields(fault))


def _one_key(choices: dict[str, Schema]) -> Schema:
    return {
        "type": "object",
        "properties": choices,
        "additionalProperties": False,
        "minProperties": 1,
        "maxProperties": 1,
    }


def _one_or_many(item: Schema) -> Schema:
    return {"anyOf": [item, {"type": "array", "items": item}]}
