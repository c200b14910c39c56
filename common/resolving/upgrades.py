"""What an earlier release stored, in today's format. No other module knows that formats differ.

Each function takes what one file holds, and changes nothing that is already up to date.
"""

from typing import Any, NamedTuple

from ..data.slots import escaped
from ..settings.teacher import AUTO, DEFAULT_KEY
from ..system.errors import UserError
from .yamltext import merge, nested

FORMAT_VERSION = 3
Json = dict[str, Any]

_CONFIG_OF_1 = {"method", "preset", "variant", "columns", "bad_rows", "pack_tokens", "save_rollouts_problems", "trl"}
"""Version 1 wrote no number into `config.yaml`. These keys stand together only in a file that it wrote."""

_QUESTION_METHODS_OF_1 = ("grpo", "expo", "spine", "atgrpo")

_PREPARED_IN_1 = [
    "stages/traces/traces.jsonl",
    "stages/demonstrations/demonstrations.jsonl",
    "stages/demonstrations/summary.json",
    "stages/self-labels/responses.jsonl",
]


class Earlier(NamedTuple):
    """The value of a newer setting that reproduces how runs behaved before it existed."""

    until: int
    """The last format that behaved so."""
    where: str
    """Which runs have the setting: `*` for all, `method=NAME`, or the name of a setting that they store."""
    setting: str
    value: Any


EARLIER_VALUES = [
    Earlier(1, "*", "overlap", "keep"),
    Earlier(1, "method=convrec", "matching", "films"),
    Earlier(1, "method=trimpi", "matching", "paper"),
    Earlier(1, "method=brrm", "grade_gap", 2),
    Earlier(1, "method=atgrpo", "lookahead", False),
    Earlier(2, "tools", "score_failures", False),
    Earlier(2, "tools", "agent_returns", "reward"),
    Earlier(2, "tools", "result_cut", "end"),
    Earlier(2, "tools", "typed_arguments", False),
    Earlier(2, "agent", "agent_formats", False),
    Earlier(2, "warm_start", "warm_start.first", False),
    Earlier(2, "warm_start", "warm_start.like_agent", False),
    Earlier(2, "*", "near_copies", False),
    Earlier(2, "*", "full_chats", False),
    Earlier(2, "*", "constrain", False),
    Earlier(2, "*", "data_weights", []),
    Earlier(2, "*", "tied_weight", 1.0),
    Earlier(2, "*", "label_smoothing", 0.0),
    Earlier(2, "method=atgrpo", "reply_schema", None),
    Earlier(2, "method=trimpi", "answer_schema", None),
    Earlier(2, "team_weight", "answer_format", "marked"),
    *(
        Earlier(2, where, setting, value)
        for where in ("answer_format", "team_weight", "policy_rollout")  # Questions, AT-GRPO and TriMPI.
        for setting, value in (("truncation_penalty", 0.0), ("long_answers", "keep"))
    ),
]


def _version(stored: Json, name: object) -> int:
    version = stored.get("format_version", 1)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(f"{name} was written by a newer grpo-recipes. Upgrade to open it.")
    return version


def record(stored: Json, name: object) -> Json:
    """`run.json`."""
    if _version(stored, name) < 2:
        absent: Json = {"recipe": stored.get("method"), "code": [], "warnings": [], "changes": [], "validation_rows": 0}
        absent |= dict.fromkeys(("id", "start", "last_step", "validation_hash", "folder"))
        absent |= {"written": _PREPARED_IN_1, "policies": ["*"] * (stored.get("method") == "atgrpo"), "models": {}}
        # It hashed rows that its readers sometimes got wrong.
        stored = absent | stored | {"rows_misread": True}
    return stored | {"format_version": FORMAT_VERSION}


def config(stored: Json, name: object) -> Json:
    """A file of settings. If a run wrote it, the result has `format_version`, and means what it meant then."""
    if "format_version" not in stored and not stored.keys() >= _CONFIG_OF_1:
        return stored
    version = _version(stored, name)
    if version < 2 and stored["method"] in _QUESTION_METHODS_OF_1:
        stored = stored | {"checker": stored.get("checker", "math")}
    if version < 2 and ("choice_prompt" in stored or "hint_prompt" in stored):
        stored = _questions_of_1(stored)
    if version < 3:
        stored = _episodes_of_2(_unnamed_keys(stored))
    marks = {"*", f"method={stored.get('method')}", *stored}
    for row in EARLIER_VALUES:
        if version <= row.until and row.where in marks:
            stored = merge(nested(row.setting, row.value), stored)
    return stored | {"format_version": FORMAT_VERSION}


def _unnamed_keys(value: Any) -> Any:
    """Formats 1 and 2 wrote the default key's variable out, which must not count as the user's naming it."""
    if isinstance(value, list):
        return list(map(_unnamed_keys, value))
    if not isinstance(value, dict):
        return value
    section = {name: _unnamed_keys(inner) for name, inner in value.items()}
    return section | {"api_key_env": AUTO} if section.get("api_key_env") == DEFAULT_KEY else section


def _episodes_of_2(stored: Json) -> Json:
    """Training added no wording to an agent's requests, and tools on the main thread had no time limit."""
    stored = stored | ({"prompt": "{question}"} if stored.get("agent") else {})
    return stored | ({"tool_seconds": 24 * 3600} if stored.get("parallel_tools") is False else {})


def _questions_of_1(stored: Json) -> Json:
    """Its wording named no columns and no JSON fields, and JSON was right or wrong as a whole."""
    wordings: dict[str, tuple[str, ...]] = {"prompt": (), "choice_prompt": (), "hint_prompt": ("answer",)}
    stored = stored | {name: escaped(stored[name], *slots) for name, slots in wordings.items() if stored.get(name)}
    return stored | ({"json_fields": [], "partial_credit": False} if stored.get("checker") == "json" else {})


def evaluation(stored: Json) -> Json:
    """`evals/*.json`, and the best checkpoint's. Version 1 told amounts from fractions by their names."""
    return {**stored, "amounts": stored.get("amounts", _named_as_amounts(stored["metrics"]))}


def comparison(stored: Json) -> Json:
    """`compare.json`."""
    if _version(stored, "compare.json") < 2:
        names = {name for variant in stored["variants"].values() for name in variant["after"]}
        stored = stored | {"amounts": _named_as_amounts(sorted(names))}
    return stored | {"format_version": FORMAT_VERSION}


def _named_as_amounts(names: Any) -> list[str]:
    return [name for name in names if name.startswith("mean_")]
