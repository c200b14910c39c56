"""A tool's schema for the model, and its arguments built from their type hints."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, Union, cast, get_args, get_origin

import typing_extensions
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from ..system.errors import UserError, first_line

Tool = Callable[..., Any]
Json = dict[str, Any]
_JSON_TYPES = (str, int, float, bool, type(None), list, dict, Any, Union, types.UnionType)
_TRL_TYPES = (*_JSON_TYPES, tuple, Literal)
"""The types that TRL's schema describes in full. It calls any other one an object."""
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def name_of(tool: Tool) -> str:
    return getattr(inner := getattr(tool, "func", tool), "__name__", type(inner).__name__)


def tool_schema(name: str, description: str, parameters: Json) -> Json:
    """A tool definition in OpenAI's format, given the JSON Schema of its arguments."""
    kept = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": kept}}


def schema_of(tool: Tool, typed: bool = True) -> Json:
    """The tool's schema as TRL builds it. With `typed`, the arguments that TRL cannot describe get pydantic's."""
    try:
        schema, adapters = _untyped_schema(tool), _adapters(_function_of(tool)) if typed else {}
    except (PydanticUserError, NameError) as error:
        raise UserError(
            f"The tool {name_of(tool)} cannot be described to the model ({first_line(error)}). "
            "Give its arguments types that JSON has, enums, dataclasses or pydantic models, defined at module level."
        ) from error
    parameters = schema["function"]["parameters"]
    known = parameters["properties"]
    rich = [
        (name, "validation", adapter)
        for name, (hint, adapter) in adapters.items()
        if name in known and not _made_of(hint, _TRL_TYPES)
    ]
    if rich:
        described, definitions = TypeAdapter.json_schemas(cast(Any, rich))
        full = inlined({"properties": {name: inner for (name, _), inner in described.items()}} | definitions)
        for name, inner in full.pop("properties").items():
            known[name] = inner | {key: known[name][key] for key in ("description", "default") if key in known[name]}
        parameters.pop("$defs", None)
        parameters |= full
    return schema


def _untyped_schema(tool: Tool) -> Json:
    """From type hints and docstring, as in TRL. Without those, from the signature."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    with suppress(DocstringParsingException, TypeHintParsingException, AttributeError, TypeError):
        return get_json_schema(tool)
    try:
        parameters = TypeAdapter(
            _with_resolved_hints(tool) if isinstance(tool, partial) else cast(Any, tool)
        ).json_schema()
    except (PydanticUserError, NameError):
        parameters = TypeAdapter(_with_resolved_hints(tool)).json_schema()
    for argument in parameters["properties"].values():
        argument.pop("title", None)
    description = inspect.getdoc(getattr(tool, "func", tool)) or ""
    return tool_schema(name_of(tool), description, parameters | {"type": "object"})


def _with_resolved_hints(tool: Tool) -> Any:
    """A plain function of the tool's signature. pydantic resolves no quoted hint of a method or a `partial`."""
    plain: Any = lambda: None  # noqa: E731
    bound = getattr(tool, "keywords", {})  # The model is not shown them: they may be secrets.
    free = [parameter for name, parameter in inspect.signature(tool).parameters.items() if name not in bound]
    plain.__signature__, plain.__annotations__ = inspect.Signature(free), _hints(_function_of(tool))
    return plain


def inlined(schema: Json) -> Json:
    """The schema in the form that chat templates can show, since many follow neither `$ref` nor `anyOf`.

    References are written out unless they are recursive, an optional value is `nullable`, and titles are dropped.
    """
    definitions, recursive = schema.get("$defs", {}), dict[str, Any]()

    def expand(part: Any, within: tuple[str, ...]) -> Any:
        if not isinstance(part, dict):
            return [expand(item, within) for item in part] if isinstance(part, list) else part
        part = {key: value for key, value in part.items() if key not in ("title", "$defs", "discriminator")}
        name = str(part.get("$ref")).removeprefix("#/$defs/")
        if name in within and name not in recursive:
            recursive[name] = None
            recursive[name] = expand(definitions[name], (name,))
        elif name in definitions and name not in within:
            del part["$ref"]
            return expand(definitions[name], (*within, name)) | expand(part, within)
        part |= {key: expand(part[key], within) for key in _SUBSCHEMAS if key in part}
        if isinstance(part.get("properties"), dict):
            part["properties"] = {key: expand(value, within) for key, value in part["properties"].items()}
        match part.get("anyOf"):
            case [{"type": _} as value, {"type": "null"}]:
                del part["anyOf"]
                return value | {"nullable": True} | part
        return part

    return expand(schema, ()) | ({"$defs": recursive} if recursive else {})


def built_arguments(tool: Tool, arguments: Mapping[str, Any]) -> Json:
    """A call's arguments as the types that the tool declares. Those of JSON's own types stay as written, as in TRL."""
    built, faults = dict(arguments), []
    for name, (_, adapter) in _adapters(_function_of(tool)).items():
        if name not in arguments or (arguments[name] is None and _defaults_to_none(tool, name)):
            continue
        try:
            built[name] = adapter.validate_json(json.dumps(arguments[name]))
        except ValidationError as error:
            faults += [f"{'.'.join(map(str, (name, *fault['loc'])))}: {fault['msg']}" for fault in error.errors()]
    if faults:
        raise ValueError("; ".join(faults))
    return built


def _defaults_to_none(tool: Tool, name: str) -> bool:
    parameter = inspect.signature(tool).parameters.get(name)
    return parameter is not None and parameter.default is None


def _function_of(tool: Tool) -> Any:
    """The function that holds the tool's type hints."""
    tool = inspect.unwrap(tool.func if isinstance(tool, partial) else tool)
    return getattr(tool, "__func__", tool) if inspect.isroutine(tool) else type(tool).__call__


def _hints(function: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(function, include_extras=True) if inspect.isfunction(function) else {}
    return {name: _with_backported_dicts(hint) for name, hint in hints.items() if name != "return"}


@lru_cache(maxsize=1024)
def _adapters(function: Any) -> dict[str, tuple[Any, TypeAdapter]]:
    """The hint and the validator of each argument that is not plain JSON. A class that pydantic rejects has none."""
    adapters = {}
    for name, hint in _hints(function).items():
        if not _made_of(hint, _JSON_TYPES):
            with suppress(PydanticUserError):
                (adapter := TypeAdapter(hint)).json_schema()
                adapters[name] = hint, adapter
    return adapters


def _made_of(hint: Any, kinds: tuple[Any, ...]) -> bool:
    origin, inner = get_origin(hint) or hint, get_args(hint)
    if origin is Literal:
        return Literal in kinds and all(type(value) in kinds for value in inner)
    is_json_key = origin is not dict or inner[:1] in ((), (str,), (Any,)) or tuple in kinds
    return origin in kinds and is_json_key and all(_made_of(part, kinds) for part in inner)


def _with_backported_dicts(hint: Any, within: tuple[Any, ...] = ()) -> Any:
    """Before Python 3.12, pydantic takes only the `TypedDict` of `typing_extensions`."""
    if typing.is_typeddict(hint) and hint not in within:
        hints = typing.get_type_hints(hint, include_extras=True)
        fields = {name: _with_backported_dicts(inner, (*within, hint)) for name, inner in hints.items()}
        return cast(Any, typing_extensions.TypedDict)(hint.__name__, fields, total=hint.__total__)
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Annotated or (changed := tuple(_with_backported_dicts(part, within) for part in inner)) == inner:
        return hint
    return cast(Any, Union if origin is types.UnionType else origin)[changed if len(changed) > 1 else changed[0]]
