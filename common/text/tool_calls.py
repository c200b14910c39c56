"""One model's tool calls: choosing their format, and writing, reading and confining them in it."""

import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from ..grammar import Grammar, GrammarError
from ..samples import Conversation, Message, Sample, ToolCall, offering, user
from ..system.errors import log
from . import tool_format
from .call_grammar import call_grammar
from .call_layout import CallLayout, call_layout

SENTINEL = "7f3a9c51"
"""Marks a place in a rendered conversation."""


def calling(*calls: ToolCall) -> Message:
    return Message("assistant", ("",), calls)


class ToolCalls:
    def __init__(self, chat: Any, render: Callable[..., str]) -> None:
        """`chat` is the `Chat` that holds this, and `render` applies its template."""
        self.chat, self._render = chat, render
        self._reader: tool_format.Reader | None = None
        self.parallel = True
        """Whether the template can write several calls in one turn. Known after `choose`."""
        self.grammar = lru_cache(maxsize=256)(self._grammar)

    def choose(self) -> None:
        """Take the template's format if a trial call is read back from it, and otherwise the plain one."""
        if self._reader:
            return
        readers = [tool_format.template_reader(self.chat.processor), self._read_plain]
        for reader in () if tool_format.is_plain(self.chat.processor.chat_template) else filter(None, readers):
            self._reader = reader
            with suppress(TemplateError, TypeError):
                prompt = self.chat.prompt(offering([user("a")], [tool_format.TRIAL_SCHEMA]))
                ids = self.ids(calling(tool_format.TRIAL))
                shown = tool_format.TRIAL.name in self.chat.decode(prompt.ids, control=True)
                if shown and reader(ids, prompt.ids, [tool_format.TRIAL_SCHEMA]).calls == (tool_format.TRIAL,):
                    other_ends = (i for i, text in self.chat.special.items() if text in tool_format.OTHER_CALL_ENDS)
                    self.chat.stop_ids |= {ids[-1], *other_ends} & self.chat.special.keys()
                    self.parallel = self._writes_two_calls()
                    return
        self._reader, template = self._read_plain, self.chat.processor.chat_template
        if not tool_format.is_plain(template):
            log.info("The model's chat template has no tool calls that can be parsed, so our plain format is used.")
            template = tool_format.PLAIN + (template["default"] if isinstance(template, dict) else template)
            self.chat.processor.chat_template = self.chat.tokenizer.chat_template = template

    def _writes_two_calls(self) -> bool:
        with suppress(TemplateError):
            return SENTINEL in self._calls_text(tool_format.TRIAL, ToolCall(SENTINEL, "{}"))
        return False

    def _grammar(self, tools: tuple[str, ...], required: bool, parallel: bool, otherwise: Grammar | None) -> Grammar:
        if not tools:
            raise GrammarError("A call needs a tool. Give at least one.")
        layout = self._layout if parallel else replace(self._layout, between=None)
        functions = [tool.get("function", tool) for tool in map(json.loads, tools)]
        return self.chat.grammars.checked(
            call_grammar(self.chat.grammars, layout, functions, required, otherwise), "A tool"
        )

    @cached_property
    def _layout(self) -> CallLayout:
        self.choose()
        try:
            return call_layout(self._calls_text, self.parallel)
        except ValueError:
            raise GrammarError("Calls cannot be confined in this model's call format. Leave them free.") from None

    def message(self, sample: Sample, tools: Sequence[str] = ()) -> Message:
        self.choose()
        assert self._reader
        schemas = [json.loads(tool) for tool in tools]
        read = self._reader(sample.ids, sample.prompt.ids, schemas)
        if read.calls:
            return read
        begun = tool_format.begins_call(self.chat.decode(sample.ids, control=True), self._opener, schemas)
        return Message("assistant", (sample.text,), (tool_format.UNREADABLE,) * begun)

    def _read_plain(self, ids: Sequence[int], prompt: Sequence[int], tools: list[Any]) -> Message:
        thought, closed, _ = (text := self.chat.decode(ids)).partition("</think>")
        in_a_call = tool_format.OPEN in thought and not (self.chat.opens_thinking() or "<think>" in thought)
        thinking = thought + closed if closed and not in_a_call else ""
        read = tool_format.read_plain(text.removeprefix(thinking))
        return replace(read, parts=(thinking + read.text,))

    @cached_property
    def _opener(self) -> str:
        """The text that every tool call begins with."""
        before = self._calls_text(tool_format.TRIAL).partition(tool_format.TRIAL.name)[0].strip()
        return tag[0] if (tag := tool_format.TAG.match(before)) else before or tool_format.OPEN

    def _calls_text(self, *calls: ToolCall) -> str:
        """A turn of calls, from the end of any thinking."""
        return self.chat.decode(self.ids(calling(*calls)), control=True).rpartition("</think>")[2].lstrip("\n")

    def ids(self, message: Message) -> list[int]:
        """A turn with calls as the model would generate it, with the token that ends it."""
        opened, whole = (
            self._render([user("a")], open_turn=True),
            self._render([user("a"), message], open_turn=False),
        )
        if self.chat.channels:  # Some prompts end in an empty thought, which a written turn lacks.
            opened = opened.removesuffix(self.chat.channels.thinking.replace("{}", ""))
        start = len(os.path.commonprefix([opened, whole]))  # noqa: RUF071
        ids = self.chat.encode(
            whole[start:].rstrip() if start == len(opened) else self._reply_text(opened, whole, start)
        )
        if self.chat.after_reply([]).strip():
            return ids
        # This template closes no turn. The model ends one by opening the next message.
        return ids + [i for i in self.after_calls([Message("tool", ("a",))])[:1] if i in self.chat.special]

    def _reply_text(self, opened: str, whole: str, start: int) -> str:
        """Where only the prompt opens a block of thinking, the reply must close it."""
        begun = max(opened.rfind("<", 0, start + 1), 0) if opened[start - 1] == "<" else start
        is_open = self.chat.opens_thinking() and not whole.startswith("</think>", begun)
        return "</think>\n\n" * is_open + whole[begun:].rstrip()

    def after_calls(self, following: Conversation) -> list[int]:
        """The template's ids from the end of a turn of calls, through their results, to the next reply."""
        following = [replace(m, parts=(m.text,)) if m.role == "tool" else m for m in following]
        calls = [ToolCall(m.name or "unknown", json.dumps({"a": SENTINEL})) for m in following if m.role == "tool"]
        called = [user("a"), calling(*calls)]
        closed = self._render(called, open_turn=False).rstrip()
        whole = self._render([*called, *following], open_turn=True)
        return self.chat.encode(whole.split(SENTINEL, len(calls))[-1].removeprefix(closed.rpartition(SENTINEL)[2]))
