"""Reshaping a conversation into one that a chat template can write."""

from dataclasses import replace
from itertools import takewhile

from ..samples import Conversation, Message, ToolCall


def one_call_a_turn(conversation: Conversation) -> Conversation:
    """Each of a turn's calls as a turn of its own, followed by its result."""
    turns: Conversation = []
    place = 0
    while place < len(conversation):
        message, place = conversation[place], place + 1
        if len(message.calls) < 2:
            turns.append(message)
            continue
        results = list(takewhile(lambda later: later.role == "tool", conversation[place : place + len(message.calls)]))
        for number, call in enumerate(message.calls):
            turns.append(replace(message, calls=(call,), parts=("",) if number else message.parts))
            turns += results[number : number + 1]
        place += len(results)
    return turns


def with_named_calls(message: Message) -> Message:
    """A stand-in for a call that did not parse, for templates that write a result only after its call."""
    return replace(message, calls=tuple(call if call.name else ToolCall("unknown", "{}") for call in message.calls))


def thinking_apart(message: Message) -> tuple[str, Message]:
    """A reply's thinking, and the reply without it. In a channel format, words before a call are thinking too."""
    thought, closed, rest = message.text.rpartition("</think>")
    if message.calls:
        thought, rest = f"{thought}\n{rest.strip()}", ""
    elif message.role != "assistant" or not (closed and thought.lstrip().startswith("<think>")):
        return "", message
    return thought.replace("<think>", "").replace("</think>", "\n").strip(), message.with_text(rest.lstrip())


def with_thinking(message: Message, text: str) -> Message:
    """A reply with this in place of its thinking. A message without any is returned as it is."""
    if message.role != "assistant":
        return message
    thought, closed, rest = message.text.partition("</think>")
    if not closed or not thought.removeprefix("<think>").strip():
        return message
    return replace(message, parts=(f"<think>{text}</think>{rest}",))
