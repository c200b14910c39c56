"""What `eval` and `predict` write, as demonstrations: what each line keeps for that, and reading it back."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

from ..data.questions import Question
from ..episodes.episode import Call, Episode
from ..grading.objects import json_in
from ..harness import Harness
from ..rows.cells import is_blank, unpacked
from ..rows.row import Row, Schema
from ..samples import Conversation, Message, Picture, ToolCall, assistant, offering
from ..system.errors import UserError, log
from ..task import Output, Problem, Task

_PER_ATTEMPT = ("outputs", "truncated", "messages", "earned", "broken", "ran_out_of", "completion_ids")


# Writing


def dialogues_of(episodes: Sequence[Episode], prompt: Conversation) -> Output:
    """Each scored episode's whole conversations, of which an agent may hold several, and the question as worded."""

    def extends(call: Call, earlier: Call) -> bool:
        length = len(earlier.conversation)
        return len(call.conversation) > length and call.conversation[:length] == earlier.conversation

    def written(last: Call, calls: list[Call]) -> dict[str, Any]:
        replied = {len(call.conversation) for call in calls if call is last or extends(last, call)}
        messages = []
        for place, message in enumerate([*last.conversation, last.reply]):
            images = sum(isinstance(part, Picture) for part in message.parts)
            given = message.role == "assistant" and place not in replied
            messages.append(
                message.as_dict() | ({"images": images} if images else {}) | ({"weight": 0} if given else {})
            )
        return {"messages": messages, "tools": list(map(json.loads, last.conversation[0].tools))}

    def whole(calls: list[Call]) -> list[dict[str, Any]]:
        return [written(call, calls) for call in calls if not any(extends(later, call) for later in calls)]

    scored = [episode for episode in episodes if not episode.unscored] or episodes
    return {"asked": _question(prompt).text, "dialogues": [whole(episode.calls) for episode in scored]}


def _question(prompt: Conversation) -> Message:
    return next(message for message in reversed(prompt) if message.role == "user")


def with_rows(lines: Sequence[Output], problems: Sequence[Problem], harness: Harness, headline: str) -> list[Output]:
    """The lines of `eval`, with each question's `row`, and the `scores` of its attempts if it has several."""

    def score(problem: Problem, line: Output, number: int) -> float | None:
        broken = line.get("broken") or [False] * len(line["outputs"])
        if broken[number]:
            return None
        one = line | {name: line[name][number : number + 1] for name in _PER_ATTEMPT if name in line}
        if "rewards" in line:  # Those of the attempts that finished.
            one["rewards"] = line["rewards"][broken[:number].count(False) :][:1]
        metric = harness.score([problem], [one]).get(headline)
        return metric.value if metric else None

    def extended(problem: Problem, line: Output) -> Output:
        line = line | {"row": problem.record()}
        if len(line["outputs"]) > 1 and line.get("score") is not None:
            line["scores"] = [score(problem, line, number) for number in range(len(line["outputs"]))]
        return line

    pairs = zip(problems, lines, strict=True)
    return [extended(problem, line) if isinstance(problem, Question) else line for problem, line in pairs]


# Reading


@dataclass(kw_only=True)
class SavedAttempt(Problem):
    problem: Question
    conversations: list[Conversation]
    """In the student's wording. Empty if the attempt did not finish, or cannot be taught."""
    score: float | None
    """None where the row was not scored."""


def _cells(row: Row) -> dict[str, Any]:
    """Lists and objects are read back from a CSV's text."""
    texts = ("id", "question", "asked")
    return {
        name: cell if name in texts else unpacked(cell) for name, cell in row.original.items() if not is_blank(cell)
    }


def is_saved_output(row: Row) -> bool:
    outputs, truncated = (unpacked(row.original.get(name)) for name in ("outputs", "truncated"))
    return isinstance(outputs, list) and (isinstance(truncated, list) or "row" in row.original)


def read_attempts(row: Row, task: Task) -> Iterator[SavedAttempt]:
    line = _cells(row)
    row.values.asked |= row.values.keys()
    record = line.get("row")
    if record is None and "question" in row.original:  # `predict` writes its outputs beside the row's own fields.
        record = {"question": ""} | {
            f.name: line[f.name] for f in fields(Question) if f.name in line.keys() - {"answer"}
        }
    if not isinstance(record, dict) or ("episode" in line and "dialogues" not in line):
        raise row.error(
            "these outputs are saved without their prompts. Write them again with `eval --out` or `predict`."
        )
    schema = Schema(task.fields, rewarded=task.gives_columns, whole=task.gives_columns or task.keeps_cells)
    for problem in task.read(Row(record, row.source, row.place, schema, row.path), "predict"):
        if not isinstance(problem, Question):
            raise row.error(f"{task.name} takes no saved outputs as demonstrations. Give whole conversations.")
        prompt, count = task.conversation(problem), len(line["outputs"])
        scores = line.get("scores") or [line.get("score")] * count
        for number, (text, score) in enumerate(zip(line["outputs"], scores, strict=True)):
            failed = any(line.get(name) and line[name][number] for name in ("truncated", "broken"))
            if failed or "unanswered" in line or float(line.get("failed_share", 0)) == 1:
                conversations = []
            elif "dialogues" in line:
                conversations = [_episode(saved, line.get("asked", ""), prompt) for saved in line["dialogues"][number]]
            else:
                conversations = [_single_reply(text, prompt)]
            taught = conversations if all(conversations) else []
            yield SavedAttempt(
                id=row.id, problem=problem, conversations=taught, score=None if score is None else float(score)
            )


def _single_reply(text: str, prompt: Conversation) -> Conversation:
    """Earlier replies in the prompt are not the teacher's. A reply that calls the row's tools is taught as calls."""
    *earlier, last = context = [replace(message, taught=False) for message in prompt]
    if last.role == "assistant":
        return [*earlier, assistant(last.text + text)]
    offered = {json.loads(tool)["function"]["name"] for tool in prompt[0].tools}
    value = json.loads(json_in(text) or "null") if offered else None
    calls: list[Any] = value if isinstance(value, list) and value else [value]
    if all(isinstance(call, dict) and str(call.get("name")) in offered for call in calls):
        thinking = "".join(text.rpartition("</think>")[:2])
        return [*context, Message("assistant", (thinking,), tuple(map(ToolCall.of, calls)))]
    return [*context, assistant(text)] if text.strip() else []


def _episode(saved: dict[str, Any], asked: str, prompt: Conversation) -> Conversation:
    """Empty where a call did not parse, or where a tool or an environment showed an image, since none is saved."""
    question = _question(prompt)
    pictures = [part for part in question.parts if isinstance(part, Picture)]
    conversation: Conversation = []
    for turn in saved["messages"]:
        message = Message.of(turn)
        if message.role == "user" and asked and asked in message.text:
            message, asked = message.with_text(message.text.replace(asked, question.text, 1)), ""
        if turn.get("images"):
            if message.role != "user" or turn["images"] != len(pictures):
                return []
            message, pictures = replace(message, parts=(*pictures, message.text)), []
        conversation.append(message)
    if any(m.role == "assistant" and not m.calls and after.role == "tool" for m, after in pairwise(conversation)):
        return []
    return offering(conversation, saved["tools"])


def right_ones(attempts: Sequence[SavedAttempt], source: str) -> list[SavedAttempt]:
    """Those that finished, with a score in the upper half of the file's range. If all tie, it must be above 0."""
    scores = [attempt.score for attempt in attempts if attempt.score is not None]
    lowest, highest = min(scores, default=0.0), max(scores, default=0.0)
    bar = (lowest + highest) / 2 if lowest < highest else 0.0
    finished = [attempt for attempt in attempts if attempt.conversations]
    kept = [attempt for attempt in finished if attempt.score is None or attempt.score > bar]
    left_out = f"{len(finished) - len(kept):,} are wrong, and {len(attempts) - len(finished):,} are incomplete"
    if not kept:
        raise UserError(
            f"{source} has no reply to learn from: {left_out}. Raise eval.max_new_tokens, or use another model."
        )
    log.info(f"{source}: {len(kept):,} of {len(attempts):,} saved replies are demonstrations; {left_out}.")
    return kept
