"""What a request's `response_format`, `tool_choice` and strict tools ask of its reply."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..grammar import Grammar, GrammarError
from ..model_interface import Chat, Sampler
from ..samples import Conversation, Sample
from .fields import Json, Refusal, unsupported

_ANY_OBJECT = json.dumps({"type": "object"})


@dataclass(frozen=True)
class ReplyFormat:
    schema: str = ""
    """The JSON Schema of a reply that is not a call."""
    description: str = ""
    tools: tuple[str, ...] = ()
    """Those that may be called, if calls are confined."""
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, body: Json, conversation: Conversation) -> "ReplyFormat | None":
        """None if the reply is free."""
        offered = conversation[0].tools
        schema, description = _schema(body.get("response_format") or {"type": "text"})
        tools, required = _choice(body.get("tool_choice") or "auto", offered)
        parallel = body.get("parallel_tool_calls") is not False
        strict = any(_function(json.loads(tool)).get("strict") for tool in tools)
        if not (schema or required or strict or tools != offered or (tools and not parallel)):
            return None
        if conversation[-1].role == "assistant":
            name = "response_format" if schema else "tool_choice" if required else "tools"
            raise unsupported(name, "cannot confine a reply that continues a final assistant message")
        if required:
            is_named = isinstance(choice := body["tool_choice"], dict) and choice["type"] == "function"
            return cls(tools=tools, required=True, parallel=parallel and not is_named)
        return cls(schema, description, tools, parallel=parallel)

    def grammar(self, chat: Chat) -> Grammar:
        name = "response_format"
        try:
            reply = Grammar.of_schema(json.loads(self.schema)) if self.schema else None
            if reply and not self.tools:
                return reply
            name = "tools"
            return chat.call_grammar(self.tools, self.required, self.parallel, reply)
        except GrammarError as error:
            raise Refusal(f"{name}: {error}", param=name) from error
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Refusal(f"{name} does not hold a valid JSON Schema ({error}).", param=name) from error

    def shown_in(self, conversation: Conversation) -> Conversation:
        """With the schema after the first user message, so that every turn of an episode starts alike."""
        if not self.schema:
            return conversation
        wanted = "a JSON object." if self.schema == _ANY_OBJECT else f"JSON that fits this schema:\n{self.schema}"
        text = f"\n\n{self.description}\nAnswer with {wanted}" if self.description else f"\n\nAnswer with {wanted}"
        place = next((place for place, message in enumerate(conversation) if message.role == "user"), 0)
        shown = replace(conversation[place], parts=(*conversation[place].parts, text))
        return [*conversation[:place], shown, *conversation[place + 1 :]]

    def closed(self, sample: Sample, sampler: Sampler) -> Sample:
        """If the token limit cut the JSON or a call short, the sample with the tokens that complete it."""
        if not (sample.truncated and (closing := sampler.closing(sample))):
            return sample
        ids, mask = sample.ids + closing, sample.mask + [False] * len(closing)
        closed = replace(sample, ids=ids, mask=mask, text=sampler.chat.decode(ids), truncated=False)
        return closed if self.schema or sampler.chat.message(closed, self.tools).calls else sample

    def content(self, text: str, chat: Chat) -> str:
        """What the client gets of a reply, or of its beginning. Thinking would keep JSON from parsing."""
        if self.schema and (chat.opens_thinking() or text.startswith("<")):
            return text.partition("</think>")[2].lstrip()
        return text


def _function(tool: Json) -> Json:
    return tool.get("function", tool)


def _schema(wanted: Any) -> tuple[str, str]:
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    if kind in ("text", "json_object"):
        return _ANY_OBJECT * (kind == "json_object"), ""
    spec = wanted.get("json_schema", wanted) if kind == "json_schema" else None
    if not (isinstance(spec, dict) and isinstance(spec.get("schema"), dict)):
        told = "response_format must have the type text, json_object, or json_schema with a 'schema'."
        raise Refusal(told, param="response_format")
    return json.dumps(spec["schema"], ensure_ascii=False), str(spec.get("description") or "")


def _choice(choice: Any, offered: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """The tools that may be called, and whether one must be."""
    named = {_function(json.loads(tool))["name"]: tool for tool in offered}
    try:
        if isinstance(choice, str):
            mode, names = choice, list(named)
        elif choice["type"] == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            mode, names = allowed["mode"], [_function(tool)["name"] for tool in allowed["tools"]]
        else:
            mode, names = {"function": "required"}[choice["type"]], [_function(choice)["name"]]
        tools = tuple(named[name] for name in names)
    except (KeyError, TypeError, AttributeError):
        mode, tools = None, ()
    if mode not in ("none", "auto", "required") or (not tools and (mode == "required" or offered)):
        told = "tool_choice must be none or auto, or with tools, required or one of the request's functions."
        raise Refusal(told, param="tool_choice")
    return tools, mode == "required"
