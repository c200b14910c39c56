"""Conversations ↔ token ids, through the model's own chat template."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError
from PIL import Image

from ..samples import Conversation, Message, Picture, Prompt, Sample, ToolCall, assistant, offering, user
from ..system.errors import UserError, log
from . import tool_format
from .channels import channels_of
from .matching import Grammars

EXPANSIONS_KEPT = 1024
_PIECE, _CUT_TOKENS = 8192, 8
"""Characters that are tokenised at once when counting, and the tokens allowed for each cut between two pieces."""
_BREAK = "\u200b"
_SENTINEL = "7f3a9c51"
_TEXT_TAGS = re.compile(r"(?i)</?(think|thinking|thought|reasoning|answer)>|\[/?THINK\]")
"""Tags that are part of a reply's text, also where the tokenizer holds them as special tokens."""
_VISUAL = re.compile(r"image|img|vision|video|row_\d+_col_\d+")


def _any_of(texts: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _escaped(pattern: re.Pattern, text: str) -> str:
    return pattern.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)


class Chat:
    """A tokenizer, or a vision-language processor, behind one interface."""

    def __init__(
        self,
        processor: Any,
        *,
        stop_ids: Sequence[int] = (),
        template_kwargs: dict[str, Any] | None = None,
        image_size: int | None = None,
        positions: int | None = None,
    ) -> None:
        self.processor = processor
        self.tokenizer = getattr(processor, "tokenizer", processor)
        self.sees_images = hasattr(processor, "image_processor")
        self.template_kwargs, self.image_size = template_kwargs or {}, image_size
        self._reader: tool_format.Reader | None = None
        self.positions = positions
        """The model's context length, where it states one."""
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.pad_id: int = self.tokenizer.pad_token_id

        special = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        special = {i: text for i, text in special.items() if not _TEXT_TAGS.fullmatch(text)}
        self._special, self._control = special, _any_of(special.values())
        self.visual_ids = {i for i, text in special.items() if self.sees_images and _VISUAL.search(text)}
        """Image placeholders and their delimiters: never sampled, and never given a loss."""
        closing = [token for token in self.encode(self._after_reply([]))[:2] if token in special]
        self.end_id: int = closing[0] if closing else self.tokenizer.eos_token_id
        """The token that ends an assistant's turn."""
        self.stop_ids = {self.end_id, self.tokenizer.eos_token_id, *stop_ids} - {None}
        self.channels = channels_of(processor.chat_template)
        self._expanded: dict[tuple, tuple[int, ...]] = {}
        self._opens_thinking = self._render([user("a")], open_turn=True).rstrip().endswith("<think>")
        self.piece = lru_cache(maxsize=None)(lambda token: self.tokenizer.decode([token]))
        """One token's own text."""

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self)

    def inert(self, text: str) -> str:
        """Escape control tokens with a zero-width space, so that text can never end a turn."""
        return _escaped(self._control, text)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, ids: Sequence[int], control: bool = False) -> str:
        if self.channels and not control:
            return self._control.sub("", self.channels.read(self.tokenizer.decode(list(ids))))
        return self.tokenizer.decode([token for token in ids if control or token not in self._special])

    def image(self, picture: Picture) -> Image.Image:
        image = picture.load()
        if self.image_size and max(image.size) > self.image_size:
            image = image.copy()
            image.thumbnail((self.image_size, self.image_size))
        return image

    def pixels(self, rows: Sequence[Sequence[Picture]]) -> dict[str, Any]:
        """The vision inputs of a batch."""
        images = [[self.image(picture) for picture in row] for row in rows if row]
        tensors = self.processor.image_processor(images=images, return_tensors="pt") if images else {}
        return {name: value for name, value in tensors.items() if hasattr(value, "to")}

    def prompt(self, conversation: Conversation) -> Prompt:
        if conversation[-1].role == "assistant":  # Its opening words.
            text, words = self._render(conversation[:-1], open_turn=True), self.inert(conversation[-1].text)
            text += words.removeprefix("<think>").lstrip() if self._opens_thinking else words
        else:
            text = self._render(conversation, open_turn=True)
        pictures = tuple(part for m in conversation for part in m.parts if isinstance(part, Picture))
        ids = tuple(self.encode(text))
        if not pictures:
            return Prompt(ids)
        images = [[self.image(picture) for picture in pictures]]
        key = (text, *(image.size for image in images[0]))  # The pixels play no part in the expansion.
        if key not in self._expanded:
            if len(self._expanded) >= EXPANSIONS_KEPT:
                self._expanded.clear()
            expanded = self.processor(text=[text], images=images, add_special_tokens=False)["input_ids"][0]
            self._expanded[key] = tuple(map(int, expanded))
        return Prompt(self._expanded[key], pictures, ids)

    def overflows(self, conversation: Conversation, limit: int) -> bool:
        """Whether the prompt is certain to be over `limit` tokens. It tokenises and decodes only until it knows."""
        if len(conversation) > limit:
            return True
        text, count = self._render(conversation, open_turn=False), 0
        for start in range(0, len(text), _PIECE):
            count += max(1, len(self.encode(text[start : start + _PIECE])) - _CUT_TOKENS)
            if count > limit:
                return True
        for picture in (part for message in conversation for part in message.parts if isinstance(part, Picture)):
            shown = self.prompt([user(picture)])
            count += sum(token in self.visual_ids for token in shown.ids) - 1  # Its placeholder was in the text.
            if count > limit:
                return True
        return False

    def opens_thinking(self) -> bool:
        """Whether the template itself writes `<think>`, so that a reply starts inside the block."""
        return self._opens_thinking

    def next_turn(self, sample: Sample, *messages: Message) -> list[int]:
        """The ids that close `sample`'s turn, add `messages` and open the reply.

        History is never rendered again: templates drop earlier reasoning, and text re-tokenises differently.
        """
        if messages[0].role != "tool":
            ids = self.encode(self._after_reply(list(messages)))
            return ids[ids.index(self.end_id) + 1 :] if sample.ids[-1] == self.end_id and self.end_id in ids else ids
        calls = [ToolCall(m.name or "unknown", json.dumps({"a": _SENTINEL})) for m in messages if m.role == "tool"]
        called = [user("a"), Message("assistant", ("",), tuple(calls))]
        closed = self._render(called, open_turn=False).rstrip()
        whole = self._render([*called, *messages], open_turn=True)
        ids = self.encode(whole.split(_SENTINEL, len(calls))[-1].removeprefix(closed.rpartition(_SENTINEL)[2]))
        if sample.ids[-1] not in self.stop_ids:
            return [self.end_id, *ids]
        return ids[1:] if ids[0] == sample.ids[-1] else ids  # Some templates open a result with the stop token.

    def keeps(self, conversation: Conversation, reply: Message) -> bool:
        """Whether the template still shows the thinking of `reply`, once `conversation` has gone on past it."""
        thought, closed, rest = reply.text.partition("</think>")
        if not closed or not thought.removeprefix("<think>").strip():
            return True
        marked = replace(reply, parts=(f"<think>{_SENTINEL}</think>{rest}",))
        return _SENTINEL in self._render([marked if m is reply else m for m in conversation], open_turn=True)

    # Tools

    def use_tools(self) -> None:
        """Choose the tool-call format. A chat template that has none is extended with our plain one."""
        if self._reader:
            return
        readers = [tool_format.template_reader(self.processor), self._read_plain]
        for reader in () if tool_format.is_plain(self.processor.chat_template) else filter(None, readers):
            self._reader = reader
            with suppress(TemplateError, TypeError):
                prompt = self.prompt(offering([user("a")], [tool_format.TRIAL_SCHEMA]))
                ids = self._call_ids(Message("assistant", ("",), (tool_format.TRIAL,)))
                shown = tool_format.TRIAL.name in self.decode(prompt.ids, control=True)
                if shown and reader(ids, prompt.ids, [tool_format.TRIAL_SCHEMA]).calls == (tool_format.TRIAL,):
                    self.stop_ids |= {ids[-1]} & self._special.keys()
                    return
        self._reader, template = self._read_plain, self.processor.chat_template
        if not tool_format.is_plain(template):
            log.info("The model's chat template has no tool calls that can be parsed, so our plain format is used.")
            template = tool_format.PLAIN + (template["default"] if isinstance(template, dict) else template)
            self.processor.chat_template = self.tokenizer.chat_template = template

    def message(self, sample: Sample, tools: Sequence[str] = ()) -> Message:
        """Parse a sampled turn into a message with its tool calls. A call that does not parse has no name."""
        self.use_tools()
        assert self._reader
        read = self._reader(sample.ids, sample.prompt.ids, [json.loads(tool) for tool in tools])
        if read.calls:
            return read
        begun = self._opener in self.decode(sample.ids, control=True).rpartition("</think>")[2]
        return Message("assistant", (sample.text,), (tool_format.UNREADABLE,) * begun)

    def _read_plain(self, ids: Sequence[int], prompt: Sequence[int], tools: list[Any]) -> Message:
        thought, closed, rest = self.decode(ids).rpartition("</think>")
        read = tool_format.read_plain(rest)
        return replace(read, parts=(thought + closed + read.text,))

    @cached_property
    def _opener(self) -> str:
        """The text that every tool call begins with."""
        text = self.decode(self._call_ids(Message("assistant", ("",), (tool_format.TRIAL,))), control=True)
        before = text.partition(tool_format.TRIAL.name)[0].rpartition("</think>")[2].strip()
        return tag[0] if (tag := tool_format.TAG.match(before)) and not self.channels else before or tool_format.OPEN

    def _call_ids(self, message: Message) -> list[int]:
        """A turn with calls as the model would generate it."""
        opened, whole = self._render([user("a")], open_turn=True), self._render([user("a"), message], open_turn=False)
        start = len(os.path.commonprefix([opened, whole]))  # noqa: RUF071
        return self.encode(whole[start:].rstrip() if start == len(opened) else self._reply_text(opened, whole, start))

    def _reply_text(self, opened: str, whole: str, start: int) -> str:
        """Where only the prompt opens a block of thinking, the reply must close it."""
        begun = max(opened.rfind("<", 0, start + 1), 0) if opened[start - 1] == "<" else start
        return "</think>\n\n" * self._opens_thinking + whole[begun:].rstrip()

    @cached_property
    def _markup(self) -> re.Pattern:
        """Matches every tag that structures a conversation, whether or not it is a special token."""
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        tags = {*tool_format.TAG.findall(str(self.processor.chat_template)), *filter(tool_format.TAG.fullmatch, added)}
        return _any_of(tags)

    # Written replies

    def reply(self, prompt: Prompt, text: str) -> Sample:
        """A finished reply that was written, not sampled."""
        written = self.channels.write(self.inert(text)) if self.channels else self.inert(text)
        ids = [*self.encode(written), self.end_id]
        return Sample(prompt, ids, [True] * len(ids), text)

    def demonstration(self, conversation: Conversation) -> Sample:
        """A whole conversation as one sequence, with the assistant's turns marked."""
        first = next(i for i, message in enumerate(conversation) if message.role == "assistant")

        def written(prompt: Prompt, message: Message) -> Sample:
            if message.calls:
                ids = self._call_ids(message)
                return Sample(prompt, ids, [True] * len(ids), message.text)
            text = message.text
            if self.opens_thinking():  # The reply starts inside the template's own block, which it must close.
                text = text.removeprefix("<think>") if "</think>" in text else f"</think>\n\n{text}"
            return self.reply(prompt, text)

        sample = written(self.prompt(conversation[:first]), conversation[first])
        between: Conversation = []
        for message in conversation[first + 1 :]:
            if message.role != "assistant":
                between.append(message)
                continue
            inserted = self.next_turn(sample, *between or [user("")])
            sample, between = sample.then(inserted, written(sample.prompt, message)), []
        return sample

    def _after_reply(self, following: Conversation) -> str:
        text = self._render([user("a"), assistant(_SENTINEL), *following], open_turn=bool(following))
        return text.partition(_SENTINEL)[2]

    def _render(self, conversation: Conversation, open_turn: bool) -> str:
        tools = [json.loads(tool) for tool in conversation[0].tools]
        if tools or any(message.calls or message.role == "tool" for message in conversation):
            self.use_tools()
        messages = [self._inert(message.as_dict()) | {"content": self._content(message)} for message in conversation]
        options = self.template_kwargs | ({"tools": self._inert(tools)} if tools else {})
        return self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **options)

    def _inert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._inert(name): self._inert(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._inert, value))
        return self.inert(value) if isinstance(value, str) else value

    def _content(self, message: Message) -> Any:
        if message.role == "tool":  # What a tool returns can neither close its own block nor open another.
            message = replace(message, parts=(_escaped(self._markup, message.text),))
        if self.sees_images:
            return [
                {"type": "text", "text": self.inert(part)} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        if any(isinstance(part, Picture) for part in message.parts):
            raise UserError("The data has images, but the model reads text only. Give another --model.")
        return self.inert(message.text)
