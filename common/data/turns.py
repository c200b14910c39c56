"""What a row asks, in any layout: a question, Alpaca's instruction and input, or a conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..grading.answers import final_answer
from ..rows.cells import json_text
from ..rows.messages import ROLES, Turn, calls_as_json, is_chat, said, tool_schemas, untemplated, unwrapped
from ..rows.row import KnownFlaw, Row
from ..samples import Conversation, Message, offering, user
from .images import image_references, picture
from .ratings import is_rated_down

TURN_FIELDS = {
    "question": (
        *("problem", "prompt", "input", "query", "messages", "conversations", "conversation"),
        *("question_text", "problem_statement", "sentence", "text"),
    ),
    "instruction": (),
    "body": (),
    "system": ("system_prompt", "system_message"),
    "history": (),
    "reply": ("output", "response", "completion"),
    "tools": ("functions", "function", "available_tools"),
    "after_question": (),
}


@dataclass
class Turns:
    question: str
    history: list[Turn] = field(default_factory=list)
    after_question: list[Turn] = field(default_factory=list)
    """The rest of the prompt: calls with their results, and the words that open the reply."""
    replies: list[Turn] = field(default_factory=list)
    """All that answers the question, ending in the assistant's last reply. It may hold the answer."""
    chat: bool = False
    images: list[Any] = field(default_factory=list)

    @property
    def reply(self) -> str | None:
        """The last reply's text, or the calls that it makes."""
        return _answering(self.replies[-1]) if self.replies else None


def _answering(turn: Turn) -> str:
    return calls_as_json(turn) if "tool_calls" in turn else turn["content"]


def is_verbatim(row: Row) -> bool:
    """As in TRL, a `prompt` column is used unchanged with a custom reward, which gets the other columns."""
    return row.schema.rewarded and row.column("question") == "prompt"


def earlier_turns(row: Row) -> list[Turn]:
    """A `history` of messages, or of Alpaca's [question, reply] pairs."""
    if is_chat(row.nested("history")):
        return row.messages("history")
    pairs = row.items("history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise row.error("'history' must be a list of messages, or of [question, reply] pairs. Correct or rename it.")
    roles = ("user", "assistant")
    return [{"role": roles[i], "content": row.as_text(pair[i], "history")} for pair in pairs for i in (0, 1)]


def turns_of(row: Row, name: str = "question", with_system: bool = True) -> Turns:
    images: list[Any] = []
    verbatim, value = is_verbatim(row), unwrapped(row.nested(name))
    instruction = "" if verbatim else row.text("instruction", "")
    if instruction and (value is None or row.column(name) == "text"):  # Alpaca's `text` holds the output too.
        messages, instruction = row.messages("instruction"), ""
    elif isinstance(value, dict) and "stem" in value:  # ARC and CommonsenseQA as published
        messages = [{"role": "user", "content": row.as_text(value["stem"], name)}]
    else:
        messages = row.messages(name, images)
    opened = None
    if found := untemplated(messages[0]["content"]):
        messages, opened = found[0] + messages[1:], None if messages[1:] else found[1]
    last = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=None)
    if last is None:
        raise row.error(f"'{name}' has no message with the role 'user'. Add one.")
    question, history = messages[last]["content"], ([] if verbatim else earlier_turns(row)) + messages[:last]
    if body := "" if verbatim else row.text("body", ""):
        question = f"{body}{'.' if body[-1].isalnum() else ''} {question}"
    given = row.get("input") if not (verbatim or is_chat(value) or name in row.schema.columns) else None
    if isinstance(given, str) and question not in (given := row.as_text(given, "input")) and given not in question:
        question = f"{question}\n\n{given}"
    if instruction and instruction not in question:
        question = f"{instruction}\n\n{question}"
    system = row.text("system", "") if with_system else ""
    if with_system and not system and row.full_chats and row.column(name) == "input":  # The Responses API
        system = row.as_text(given, "instructions") if isinstance(given := row.values.get("instructions"), str) else ""
    if system and all(message["content"] != system for message in history):
        history.insert(0, {"role": "system", "content": system})
    later = [turn for turn in messages[last + 1 :] if turn["role"] != "assistant" or said(turn)]
    history += [turn for turn in later if turn["role"] == "system"]
    later = [turn for turn in later if turn["role"] != "system"]
    later += row.messages("after_question") if is_chat(row.nested("after_question")) else []
    turns = Turns(question, history, later, [], is_chat(value) or bool(found), images)
    if later and later[-1]["role"] == "assistant" and not (_opens(row, name, later[-1]) if opened is None else opened):
        turns.after_question, turns.replies = [], later
    return turns


def _opens(row: Row, name: str, turn: Turn) -> bool:
    """Whether a final assistant message is a prefill that the reply continues, rather than the reply itself."""
    text = turn["content"]
    if "tool_calls" in turn:
        return False
    if is_verbatim(row) or row.has("after_question") or text.rfind("<think>") > text.rfind("</think>"):
        return True
    if row.column(name) != "prompt" or final_answer(text) is not None:
        return False
    gold = next((row.get(column) for column in ("answer", "reply", "solution") if row.has(column)), None)
    return text.endswith(":") or (gold is not None and str(gold).casefold() not in text.casefold())


def _in_reply_column(row: Row) -> list[Turn]:
    if is_chat(row.nested("reply")):
        return row.messages("reply")
    value = row.get("reply")
    if value is None or isinstance(value, list):
        return []
    return [{"role": "assistant", "content": json_text(value) if isinstance(value, dict) else row.text("reply")}]


def reply_of(row: Row) -> str | None:
    """The reply that a row of supervised data gives: in a column, or as its conversation's last turn."""
    if row.has("reply"):
        return next((_answering(turn) for turn in _in_reply_column(row)[-1:]), None)
    return turns_of(row).reply if row.has("question") else None


def tools_of(row: Row, history: Sequence[Turn]) -> list[dict[str, Any]]:
    """The row's tools, except those that its system message already describes."""
    request = row.nested("question")
    inside = request.get("tools") if isinstance(request, dict) else None
    tools = tool_schemas(inside or row.unpadded("tools"))
    if tools is None:
        row.values.asked.discard(row.column("tools") or "")  # It is a column like any other.
        return []
    system = "".join(turn["content"] for turn in history if turn["role"] == "system")
    return [tool for tool in tools if not ("parameters" in system and tool["function"]["name"] in system)]


def check_roles(row: Row, turns: Sequence[Turn]) -> None:
    """Many chat templates leave out a message whose role they do not know."""
    if role := next((turn["role"] for turn in turns if turn["role"] not in ROLES), None):
        raise row.error(f"a message has the role '{role[:40]}'. Make it one of {', '.join(ROLES)}.")


def conversation_of(
    history: Sequence[Turn], question: Message, later: Sequence[Turn], tools: Sequence[dict[str, Any]]
) -> Conversation:
    return offering([*map(Message.of, history), question, *map(Message.of, later)], tools)


def whole_conversation(row: Row, image_folder: str = "") -> Conversation | None:
    """All of a row's turns, up to the assistant's last reply. None for a question that has only an answer."""
    turns = turns_of(row)
    later, given = turns.replies or turns.after_question, _in_reply_column(row)
    if given and not turns.replies:
        if later and later[-1]["role"] == given[0]["role"] == "assistant":  # The reply goes on from its opening words.
            *later, opening = later
            given[0]["content"] = f"{opening['content']} {given[0]['content']}"
        later = [*later, *given]
    elif not turns.replies and (row.has("answer") or (later and later[-1]["role"] == "assistant")):
        return None
    check_roles(row, [*turns.history, *later])
    images = map(picture, image_references(row, folder=image_folder, more=turns.images))
    whole = conversation_of(turns.history, user(*images, turns.question), later, tools_of(row, turns.history))
    had_replies = any(message.role == "assistant" for message in whole)
    while whole and not (whole[-1].role == "assistant" and whole[-1].taught):
        whole.pop()
    if had_replies and not whole:
        raise KnownFlaw(f"{row.where}: each of its replies has the weight 0, so it teaches nothing.")
    if any(turn.get("weight", 0) for turn in (*turns.history, *later)):
        row.remarks.append("a reply has a weight other than 0 and 1, and is learned like any other")
    if whole and is_rated_down(row, reply_of(row)):
        raise row.error("its 'label' rates the reply as bad, so it is no demonstration. Remove the row.")
    return whole or None


def flatten(messages: list[Turn]) -> str:
    """One message's own text, or a conversation as role-prefixed lines."""
    if len(messages) == 1:
        return said(messages[0])
    return "\n".join(f"{message['role'].capitalize()}: {said(message)}" for message in messages)
