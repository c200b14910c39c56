"""Conversations ↔ token ids, through the model's own chat template."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from typing import Any

from jinja2 import TemplateError
from PIL import Image

from ..grammar import Grammar
from ..samples import (
    Conversation,
    Inserted,
    Message,
    Picture,
    Prompt,
    Rendered,
    Sample,
    assistant,
    images_after_results,
    user,
)
from ..system.errors import UserError
from . import history, tool_format
from .channels import channels_of
from .matching import Grammars
from .tool_calls import SENTINEL, ToolCalls, calling

EXPANSIONS_KEPT = 1024
_PIECE, _CUT_TOKENS = 8192, 8
"""Characters that are tokenised at once when counting, and the tokens allowed for each cut between two pieces."""
_BREAK = "\u200b"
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
        self._calls = ToolCalls(self, self._render)
        self.channels = channels_of(processor.chat_template)
        self.positions = positions
        """The model's context length, where it states one."""
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.pad_id: int = self.tokenizer.pad_token_id

        special = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        special = {i: text for i, text in special.items() if not _TEXT_TAGS.fullmatch(text)}
        self.special, self._control = special, _any_of(special.values())
        self.visual_ids = {i for i, text in special.items() if self.sees_images and _VISUAL.search(text)}
        """Image placeholders and their delimiters: never sampled, and never given a loss."""
        closing = [token for token in self.encode(self.after_reply([]))[:2] if token in special]
        self.end_id: int = closing[0] if closing else self.tokenizer.eos_token_id
        """The token that ends an assistant's turn."""
        self.stop_ids = {self.end_id, self.tokenizer.eos_token_id, *stop_ids} - {None}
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
        return self.tokenizer.decode([token for token in ids if control or token not in self.special])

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
        in_results = any(isinstance(part, Picture) for m in conversation if m.role == "tool" for part in m.parts)
        if in_results and self.sees_images and not self._shows_images_in_results:
            conversation = images_after_results(conversation)
        if conversation[-1].role == "assistant":  # Its opening words.
            text, words = self._render(conversation[:-1], open_turn=True), self.inert(conversation[-1].text)
            text += words.removeprefix("<think>").lstrip() if self._opens_thinking else words
        else:
            text = self._render(conversation, open_turn=True)
        pictures = tuple(part for m in conversation for part in m.parts if isinstance(part, Picture))
        ids = tuple(self.encode(text))
        if not pictures:
            return Prompt(ids, rendered=(Rendered(0, len(ids), tuple(conversation)),))
        images = [[self.image(picture) for picture in pictures]]
        key = (text, *(image.size for image in images[0]))  # The pixels play no part in the expansion.
        if key not in self._expanded:
            if len(self._expanded) >= EXPANSIONS_KEPT:
                self._expanded.clear()
            expanded = self.processor(text=[text], images=images, add_special_tokens=False)["input_ids"][0]
            self._expanded[key] = tuple(map(int, expanded))
        whole = self._expanded[key]
        return Prompt(whole, pictures, ids, (Rendered(0, len(whole), tuple(conversation)),))

    @cached_property
    def _shows_images_in_results(self) -> bool:
        """Whether the template writes a placeholder for an image in a tool's result."""
        result = Message("tool", (Picture("", lambda: Image.new("RGB", (1, 1))), "a"), name=tool_format.TRIAL.name)
        with suppress(TemplateError, TypeError):
            text = self._render([user("a"), calling(tool_format.TRIAL), result], open_turn=True)
            return not self.visual_ids.isdisjoint(self.encode(text))
        return False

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

    @cached_property
    def replies_on_a_new_line(self) -> bool:
        """Whether the model, and not the prompt, writes the line break after the turn's header."""
        opened = self._render([user("a")], open_turn=True)
        written = self._render([user("a"), assistant("a")], open_turn=False)
        return not self._opens_thinking and written.startswith(f"{opened}\n")

    def next_turn(self, sample: Sample, *messages: Message) -> list[int]:
        """The ids that close `sample`'s turn, add `messages` and open the reply.

        History is never rendered again: templates drop earlier reasoning, and text re-tokenises differently.
        """
        return Inserted(self._between_turns(sample, messages), messages)

    def _between_turns(self, sample: Sample, messages: Sequence[Message]) -> list[int]:
        if messages[0].role != "tool":
            ids = self.encode(self.after_reply(list(messages)))
            if sample.ids[-1] == self.end_id and self.end_id in ids:
                return ids[ids.index(self.end_id) + 1 :]
        else:
            ids = self._calls.after_calls(list(messages))
            if sample.ids[-1] not in self.stop_ids:
                return ids if ids[0] in self.stop_ids else [self.end_id, *ids]
        # Some templates open the next message with the token that ends a turn.
        return ids[1:] if ids[0] == sample.ids[-1] and ids[0] in self.stop_ids else ids

    @cached_property
    def _rewrites_end(self) -> bool:
        """Whether an earlier reply is closed by another token than the one that the model ends it with."""
        last, earlier = self.encode(self.after_reply([])), self.encode(self.after_reply([user("a")]))
        return last[:1] == [self.end_id] and self.end_id not in earlier

    def keeps(self, conversation: Conversation, reply: Message) -> bool:
        """Whether the template still shows all that the model read and wrote up to `reply`, after what follows it."""
        place = max(place for place, message in enumerate(conversation) if message is reply)
        if not reply.calls and self._rewrites_end:
            return False
        marked = [history.with_thinking(message, SENTINEL) for message in conversation]
        if marked == conversation:
            return True
        shown = self._render(marked[:place], open_turn=True).count(SENTINEL) + (marked[place] is not reply)
        return self._render(marked, open_turn=True).count(SENTINEL) >= shown

    # Tools

    def use_tools(self) -> None:
        """Choose the tool-call format. A chat template that has none is extended with our plain one."""
        self._calls.choose()

    def message(self, sample: Sample, tools: Sequence[str] = ()) -> Message:
        """Parse a sampled turn into a message with its tool calls. A call that does not parse has no name."""
        return self._calls.message(sample, tools)

    def call_grammar(
        self,
        tools: Sequence[str | Mapping[str, Any]],
        required: bool,
        parallel: bool = True,
        otherwise: Grammar | None = None,
    ) -> Grammar:
        """Calls to `tools` that fit their schemas. Unless `required`, free text, or else `otherwise`, may reply."""
        schemas = tuple(tool if isinstance(tool, str) else json.dumps(tool) for tool in tools)
        return self._calls.grammar(schemas, required, parallel, otherwise)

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
        """A whole conversation as one sequence, with the assistant's turns marked unless they are context only."""
        if any(message.calls for message in conversation):
            self.use_tools()
        if not self._calls.parallel:
            conversation = history.one_call_a_turn(conversation)
            if any(first.calls and second.calls for first, second in pairwise(conversation)):
                raise UserError(
                    "A demonstration makes several calls in a turn without their results, and this model writes one "
                    "call at a time. Add each call's result, or remove the row."
                )
        first = next(i for i, message in enumerate(conversation) if message.role == "assistant")

        def written(prompt: Prompt, message: Message) -> Sample:
            text = message.text
            if message.calls:
                ids = self._calls.ids(message)
            else:
                if self.opens_thinking():  # The reply starts inside the template's own block, which it must close.
                    text = text.removeprefix("<think>") if "</think>" in text else f"</think>\n\n{text}"
                ids = self.reply(prompt, text).ids
            return Sample(prompt, ids, [message.taught] * len(ids), text)

        sample = written(self.prompt(conversation[:first]), conversation[first])
        between: Conversation = []
        for message in conversation[first + 1 :]:
            if message.role != "assistant":
                between.append(message)
                continue
            if sample.ids[-1] == self.end_id and self._rewrites_end:
                sample = replace(sample, ids=sample.ids[:-1], mask=sample.mask[:-1])
            inserted = self.next_turn(sample, *between or [user("")])
            sample, between = sample.then(inserted, written(sample.prompt, message)), []
        return sample

    def after_reply(self, following: Conversation) -> str:
        """The template's text from the end of a reply's words."""
        text = self._render([user("a"), assistant(SENTINEL), *following], open_turn=bool(following))
        return text.partition(SENTINEL)[2]

    def _render(self, conversation: Conversation, open_turn: bool) -> str:
        tools = [json.loads(tool) for tool in conversation[0].tools]
        if tools or any(message.calls or message.role == "tool" for message in conversation):
            self.use_tools()
        turns = conversation if self._calls.parallel else history.one_call_a_turn(conversation)
        messages = list(map(self._for_template, turns))
        options = self.template_kwargs | ({"tools": self._inert(tools)} if tools else {})
        return self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=open_turn, **options)

    def _for_template(self, message: Message) -> dict[str, Any]:
        apart = {}
        if self.channels:
            thought, message = history.thinking_apart(history.with_named_calls(message))
            apart = {self.channels.field: thought} if thought else {}
        return self._inert(message.as_dict() | apart) | {"content": self._content(message)}

    def _inert(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._inert(name): self._inert(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._inert, value))
        return self.inert(value) if isinstance(value, str) else value

    def _content(self, message: Message) -> Any:
        if message.role == "tool":  # What a tool returns can neither close its own block nor open another.
            parts: list[Any] = []
            for is_text, run in groupby(message.parts or ("",), lambda part: isinstance(part, str)):
                alike = list(run)
                parts += [_escaped(self._markup, "".join(map(str, alike)))] if is_text else alike
            message = replace(message, parts=tuple(parts))
        if self.sees_images:
            return [
                {"type": "text", "text": self.inert(part)} if isinstance(part, str) else {"type": "image"}
                for part in message.parts
            ]
        if any(isinstance(part, Picture) for part in message.parts):
            raise UserError("The data has images, but the model reads text only. Give another --model.")
        return self.inert(message.text)
