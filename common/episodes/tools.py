"""Tools: loading them, and running the model's calls so that no failure stops the run."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from ..samples import Message, ToolCall
from ..settings import usercode
from ..settings.mcp_spec import MCP
from ..system.errors import UserError
from . import limits
from .batcher import RequestBatcher
from .config import EpisodeSettings
from .content import Parts, has_images, parts_of
from .episode import Episode, Unscorable
from .mcp_client import McpTool, load_mcp_tools
from .schemas import Tool, built_arguments, name_of

NO_IMAGE = "[An image is left out.]"
"""What a model that reads only text gets in place of an image in a tool's result."""
UNKNOWN = "unknown"
"""The metric name for a tool call that names no known tool, or does not parse."""
_NEEDS_MAIN = re.compile(r"SQLite objects created in a thread can only|signal only works in main thread")
"""The errors by which SQLite and `signal` reject another thread. Nothing has run yet, so a retry is safe."""


def load_tools(specs: Sequence[str], seconds: float = EpisodeSettings().tool_seconds) -> list[Tool]:
    tools: list[Tool] = []
    for spec in specs:
        if spec.startswith(MCP):
            tools += load_mcp_tools(spec, seconds)
        elif not spec.endswith(f":{usercode.ALL}"):
            if not callable(tool := usercode.load(spec, "--tools")) or inspect.isclass(tool):
                raise UserError(f"--tools {spec} is not a function. Give a class whose methods are tools to --env.")
            tools.append(tool)
        elif not (found := usercode.load(spec, "--tools")):
            raise UserError(f"--tools {spec.removesuffix(f':{usercode.ALL}')} defines no public function. Add one.")
        else:
            tools += found
    return tools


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
        self._one_at_a_time = threading.Lock()
        self.left_images_out: set[str] = set()
        """The tools whose images the model could not be shown."""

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

    def cut(self, message: Message, episode: Episode) -> Message:
        """Truncate to `result_chars`. By default both ends are kept, since a question or an error is at one of them."""
        parts = (part.encode(errors="replace").decode() if isinstance(part, str) else part for part in message.parts)
        message = replace(message, parts=tuple(parts))
        if len(text := message.text) <= (limit := self.settings.result_chars):
            return message
        episode.results_cut += 1
        tail = limit // 2 if self.settings.result_cut == "middle" else 0
        note = f"… [cut at {limit:,} of {len(text):,} characters]"
        return message.with_text(text[: limit - tail] + note + (f" …{text[-tail:]}" if tail else ""))

    @property
    def sees_images(self) -> bool:
        return not self.batcher or self.batcher.sampler.chat.sees_images

    def _run(self, tool: Tool, arguments: dict[str, Any]) -> Parts:
        if isinstance(tool, McpTool):
            with nullcontext() if self.settings.parallel_tools else self._one_at_a_time:
                return parts_of(tool(**arguments))
        return parts_of(self(tool, **built_arguments(tool, arguments) if self.settings.typed_arguments else arguments))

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
            parts = self._run(tools[call.name], arguments)
        except (CancelledError, Unscorable):
            raise
        except (Exception, SystemExit) as error:
            episode.tool_failures[counted] += 1
            parts = (str({"error": str(error) or type(error).__name__}),)
        if has_images(parts) and not self.sees_images:
            self.left_images_out.add(call.name)
            parts = ("".join(part if isinstance(part, str) else NO_IMAGE for part in parts),)
        return self.cut(Message("tool", parts, name=call.name or UNKNOWN), episode)


def _run_blocking(work: Callable[[], Any]) -> Any:
    """Run an `async` function that never awaits on this thread, so that it cannot block the shared event loop."""
    result = work()
    return asyncio.run(result) if limits.never_awaits(result) else result
