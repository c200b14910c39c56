"""Tools: loading them, describing them to the model, and running its calls so that no failure stops the run."""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, cast

from pydantic import PydanticUserError, TypeAdapter

from ..samples import Message, ToolCall
from ..settings import usercode
from ..system.errors import UserError, first_line
from . import limits
from .batcher import RequestBatcher
from .config import EpisodeSettings
from .episode import Episode, Unscorable

Tool = Callable[..., Any]
UNKNOWN = "unknown"
"""The metric name for a tool call that names no known tool, or does not parse."""
_NEEDS_MAIN = re.compile(r"SQLite objects created in a thread can only|signal only works in main thread")
"""The errors by which SQLite and `signal` reject another thread. Nothing has run yet, so a retry is safe."""


def load_tools(specs: Sequence[str]) -> list[Tool]:
    tools: list[Tool] = []
    for spec in specs:
        if not spec.endswith(f":{usercode.ALL}"):
            if not callable(tool := usercode.load(spec, "--tools")) or inspect.isclass(tool):
                raise UserError(f"--tools {spec} is not a function. Give a class whose methods are tools to --env.")
            tools.append(tool)
        elif not (found := usercode.load(spec, "--tools")):
            raise UserError(f"--tools {spec.removesuffix(f':{usercode.ALL}')} defines no public function. Add one.")
        else:
            tools += found
    return tools


def name_of(tool: Tool) -> str:
    return getattr(inner := getattr(tool, "func", tool), "__name__", type(inner).__name__)


def schema_of(tool: Tool) -> dict[str, Any]:
    """The tool's schema as TRL builds it, from type hints and docstring. Without those, from the signature."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(tool)
    except (DocstringParsingException, TypeHintParsingException, AttributeError):
        try:
            parameters = TypeAdapter(cast(Any, tool)).json_schema()
        except PydanticUserError as error:
            raise UserError(
                f"The tool {name_of(tool)} cannot be described to the model ({first_line(error)}). "
                "Give its arguments types that JSON has."
            ) from error
    for argument in parameters["properties"].values():
        argument.pop("title", None)
    return tool_schema(
        name_of(tool), inspect.getdoc(getattr(tool, "func", tool)) or "", parameters | {"type": "object"}
    )


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """A tool definition in OpenAI's format, given the JSON Schema of its arguments."""
    kept = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": kept}}


def by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(name_of(tool), tool) != tool:
            raise UserError(f"Two tools are called {name_of(tool)}. Rename one.")
    return named


class ToolRunner:
    """Runs the user's functions for the episodes, each within the time limit."""

    def __init__(self, settings: EpisodeSettings, batcher: RequestBatcher | None = None) -> None:
        self.settings, self.batcher = settings, batcher
        self._on_main: set[str] = set()

    def __call__(self, function: Tool, /, *values: Any, **named: Any) -> Any:
        """Raises what the function raises, or `TimeoutError`."""
        name, seconds = f"The tool {name_of(function)}", self.settings.tool_seconds
        work = partial(function, *values, **named)
        if self.settings.parallel_tools and name not in self._on_main:
            try:
                result = limits.on_new_thread(partial(_run_blocking, work), name, seconds)
            except Exception as error:
                if not _NEEDS_MAIN.search(str(error)):
                    raise
            else:  # A tool may return its errors.
                if not (isinstance(result, str | dict) and _NEEDS_MAIN.search(str(result))):
                    return limits.awaited(result, name, seconds)
            self._on_main.add(name)
        limited = partial(limits.on_this_thread, work, name, seconds)
        return limits.awaited(self.batcher.on_main(limited) if self.batcher else limited(), name, seconds)

    def cut(self, text: str, episode: Episode) -> str:
        """Truncate to `result_chars`. By default both ends are kept, since a question or an error is at one of them."""
        limit, text = self.settings.result_chars, text.encode(errors="replace").decode()
        if len(text) <= limit:
            return text
        episode.results_cut += 1
        tail = limit // 2 if self.settings.result_cut == "middle" else 0
        note = f"… [cut at {limit:,} of {len(text):,} characters]"
        return text[: limit - tail] + note + (f" …{text[-tail:]}" if tail else "")

    def answer(self, call: ToolCall, tools: dict[str, Tool], episode: Episode) -> Message:
        """Run a tool call. Returns its result or its error as a message, formatted as in TRL."""
        counted = call.name if call.name in tools else UNKNOWN
        episode.tool_calls[counted] += 1
        try:
            if not call.name:
                raise ValueError("The call could not be parsed.")
            if call.name not in tools:
                raise ValueError(f"Tool {call.name} not found.")
            if not isinstance(arguments := json.loads(call.arguments), dict):
                raise ValueError("The arguments must be an object.")
            text = as_text(self(tools[call.name], **arguments))
        except (CancelledError, Unscorable):
            raise
        except (Exception, SystemExit) as error:
            episode.tool_failures[counted] += 1
            text = str({"error": str(error) or type(error).__name__})
        return Message("tool", (self.cut(text, episode),), name=call.name or UNKNOWN)


def _run_blocking(work: Callable[[], Any]) -> Any:
    """Run an `async` function that never awaits on this thread, so that it cannot block the shared event loop."""
    result = work()
    return asyncio.run(result) if limits.never_awaits(result) else result


def as_text(result: Any) -> str:
    """Convert a result to text. A list of content blocks is joined."""
    if isinstance(result, list) and result and all(isinstance(part, dict) and "type" in part for part in result):
        if any(part["type"] == "image" for part in result):
            raise TypeError("Images cannot be returned to the model.")
        if all(part["type"] == "text" for part in result):
            return "".join(str(part.get("text", "")) for part in result)
    return str(result)
