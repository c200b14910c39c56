"""Rows → queries. A row's columns say what it is: a CLEVR scene, a GTA dialogue, multiple choice, or custom."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ...common.data.choices import CHOICE_FIELDS, choices_of, gold_letter
from ...common.data.images import image_references, locate
from ...common.data.turns import turns_of
from ...common.grading.answers import tagged
from ...common.rows.row import Row
from ...common.system.errors import suggest
from ...common.system.seeds import derive
from ...common.task import Problem, Purpose, Wording
from .builtin import gta, scenes, trees
from .calls import Call, parse_call
from .config import TrimpiSettings
from .reward import boxed_answer, reply

NUMBERED_IMAGES = tuple(f"image_{number}" for number in range(1, 8))
"""MMMU's columns."""
FIELDS: dict[str, tuple[str, ...]] = {
    **CHOICE_FIELDS,
    **scenes.SCENE_FIELDS,
    "query": ("question", "prompt", "input", "problem", "messages", "conversations", "conversation"),
    "instruction": (),
    "history": (),
    "answer": (*CHOICE_FIELDS.get("answer", ()), "label", "target", "output"),
    "trace": ("reasoning", "rationale"),
    **dict.fromkeys(("override_answer", "policy", "dialogs", "files", "profile", "dialogue", *NUMBERED_IMAGES), ()),
}


@dataclass(kw_only=True)
class Query(Problem):
    query: str
    images: list[str] = field(default_factory=list)
    answer: str | None = None
    trace: str | None = None
    override_answer: str | None = None
    """The answer under `checks.override_policy`."""
    policy: str | None = None
    """ClevrPolicy: the tree's name."""
    objects: list[trees.Thing] = field(default_factory=list)
    profile: gta.Profile = field(default_factory=dict)
    dialogue: str | None = None
    """GTAPolicy: equal for all calls of one dialogue."""
    choices: list[str] = field(default_factory=list)

    @property
    def kind(self) -> Literal["clevr", "gta", "quiz", "custom"]:
        return "clevr" if self.objects else "gta" if self.profile else "quiz" if self.choices else "custom"

    def identity(self) -> str:
        """A scene is held out with all its policies, and a dialogue with all its calls."""
        if self.objects:
            return json.dumps(self.objects)
        return self.dialogue or repr((" ".join(self.query.casefold().split()), self.images, self.choices))

    def wording(self) -> Wording | None:
        return Wording(self.query, self.answer, repr(self.images)) if self.kind == "custom" else None


def read(row: Row, purpose: Purpose, settings: TrimpiSettings) -> Iterator[Query]:
    if row.has("objects") and not settings.policy:
        yield from _scene(row, settings)
    elif row.has("dialogs"):
        yield from _dialogue(row, settings)
    else:
        yield _plain(row, purpose, settings)


def _scene(row: Row, settings: TrimpiSettings) -> Iterator[Query]:
    clevr, known = settings.clevr, trees.policy_names(settings.clevr)
    if clevr.max_scenes and row.path and not row.has("policy") and row.number > clevr.max_scenes:
        return
    things, images = scenes.things_of(row), scenes.images_of(row, clevr)
    for name in [row.text("policy")] if row.has("policy") else known:
        if name not in known:
            raise row.error(f"clevr.policies={clevr.policies} has no policy '{name[:60]}'. {suggest(name, known)}")
        answer = trees.follow(trees.named_tree(name, clevr), things)[1]
        if row.has("policy") and row.text("answer", answer) != answer:
            raise row.error(
                f"policy {name} gives '{answer}', not '{row.text('answer')[:60]}'. "
                "Use the --preset and clevr settings that the file was prepared with."
            )
        yield Query(
            id=row.id if row.has("policy") else f"{row.id}-{name}",
            query=trees.query(name, clevr.style),
            images=images,
            answer=answer,
            trace=(row.text("trace", "") or None) if row.has("policy") else None,
            policy=name,
            objects=things,
        )


def _profile(row: Row) -> gta.Profile:
    try:
        given = row.nested("profile")
        profile = {"account": given["account"].upper(), "credits": int(given["credits"]), "age": int(given["age"])}
        if profile["account"] not in ("A", "B", "C", "D"):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise row.error('write \'profile\' as {"account": "A" to "D", "credits": 300, "age": 40}.') from error
    return profile


def _known_tool(row: Row, name: str) -> None:
    if gta.unversioned(name) not in gta.TOOLS:
        raise row.error(f"GTAPolicy has no tool '{name[:60]}'. {suggest(name, gta.TOOLS)}")


def _call(row: Row, entry: Any) -> Call:
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    try:
        arguments = function["arguments"]  # type: ignore[index]
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        # Parquet pads each call with the arguments of all other tools.
        call = Call(str(function["name"]), {k: v for k, v in arguments.items() if v is not None})  # type: ignore[index]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise row.error("each of 'tool_calls' needs a 'name' and an object of 'arguments'.") from error
    _known_tool(row, call.name)
    return call


def _dialogue(row: Row, settings: TrimpiSettings) -> list[Query]:
    """Each tool call is one query, which holds the calls before it and their results."""
    turns = row.items("dialogs")
    if not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        raise row.error("'dialogs' must be a list of messages, each with a 'role'.")
    files = [row.as_text(file.get("path") if isinstance(file, dict) else file, "files") for file in row.items("files")]
    try:
        images = image_references(row) or [locate(file, row.path.parent if row.path else Path()) for file in files]
    except (ValueError, OSError) as error:
        raise row.error(str(error)) from error
    key = f"{derive(files, str(turns[:1] and turns[0].get('content'))):x}"
    profile = _profile(row) if row.has("profile") else gta.random_profile(key)
    lines, queries = [f"Images: {', '.join(files) or 'none'}"], list[Query]()
    for turn in turns:
        content = turn.get("content")
        content = content.get("content") if isinstance(content, dict) else content
        if turn["role"] in ("user", "tool"):
            said = content if isinstance(content, str) else json.dumps(content)
            lines.append(f"{'Request' if turn['role'] == 'user' else 'Result'}: {row.as_text(said, 'dialogs')}")
        entries = turn.get("tool_calls") or []
        for call in (_call(row, entry) for entry in (entries if isinstance(entries, list) else [entries])):
            answer = call._replace(name=gta.versioned(call.name, profile)).text()
            query = Query(id=f"{row.id}-{len(queries) + 1}", query="\n".join(lines).strip(), images=images)
            queries.append(replace(query, answer=row.as_text(answer, "dialogs"), profile=profile, dialogue=key))
            # Without its version, which would give away the answer to a later call of the same tool.
            lines.append(f"Call: {row.as_text(call._replace(name=gta.unversioned(call.name)).text(), 'dialogs')}")
    return queries


def _answer(row: Row, name: str, last_turn: str | None = None) -> str:
    value = last_turn if last_turn and not row.has(name) else row.need(name)
    answer = row.as_text(json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value, name)
    answer = row.checked(tagged(answer) or answer, name)
    if boxed_answer(reply(answer)) != answer:
        raise row.error(f"'{name}' cannot be read back from a \\boxed{{}}. Give the bare answer, with matched braces.")
    return answer


def _plain(row: Row, purpose: Purpose, settings: TrimpiSettings) -> Query:
    turns = turns_of(row, "query", with_system=False)  # A system prompt may be the policy, which must stay unseen.
    images = image_references(row, more=turns.images)
    images += [image for name in NUMBERED_IMAGES for image in image_references(row, name)]
    said = [*turns.history, {"role": "user", "content": turns.question}]
    text = "\n".join(f"{m['role']}: {m['content']}" for m in said) if turns.history else turns.question
    query = Query(id=row.id, query=text, images=images, choices=choices_of(row), trace=row.text("trace", "") or None)
    if row.has("profile") and not settings.policy:
        query.profile, query.dialogue = _profile(row), row.text("dialogue", "") or None
    if purpose == "train" and query.choices:
        raise row.error("multiple-choice rows only measure forgetting. Give them as --eval-data.")
    if purpose == "predict":
        return query
    query.answer = gold_letter(row, query.choices) if query.choices else _answer(row, "answer", turns.reply)
    if query.answer is None:
        raise row.error("'answer' is missing or names none of the choices. Give a letter or a choice's text.")
    if query.profile:
        if (call := parse_call(query.answer)) is None:
            raise row.error('a row with a \'profile\' needs the answer {"name": ..., "arguments": {...}}.')
        _known_tool(row, call.name)
        query.answer = call._replace(name=gta.versioned(call.name, query.profile)).text()
    evaluated = purpose == "eval" or (purpose == "train" and not settings.eval_data)
    if query.kind == "custom" and (row.has("override_answer") or (evaluated and settings.checks.override_policy)):
        query.override_answer = _answer(row, "override_answer")
    return query
