"""The report's test rows before and after training, and its confusion matrix."""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...system.files import read_jsonl
from ..folder import RunFolder

MAX_ROWS = 25
"""The most rows shown of each kind: better, worse and unchanged."""
MAX_CHARACTERS = 3000
MAX_LABELS = 15
"""Beyond this, the commonest mistakes are listed in place of the whole table."""
NO_LABEL = "(none)"


@dataclass
class Kind:
    title: str
    count: int = 0
    shown: list[dict[str, Any]] = field(default_factory=list)


def _clipped(value: Any) -> Any:
    """Long texts lose their middle, since a reply's answer is at its end."""
    if isinstance(value, dict):
        return {name: _clipped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_clipped(item) for item in value]
    if isinstance(value, str) and value.startswith("data:image/"):
        return "(an image)"
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        return f"{value[: MAX_CHARACTERS // 2]} […] {value[-MAX_CHARACTERS // 2 :]}"
    return value


def _attempt(line: dict[str, Any]) -> dict[str, Any]:
    """The first reply to a row, with the row's score."""
    text, messages = (next(iter(line.get(name) or ()), "") for name in ("outputs", "messages"))
    return {"score": line["score"], "text": text, "messages": messages, "of": len(line["outputs"])}


def changed_rows(run: RunFolder, room: int) -> list[Kind]:
    """Rows that improved, got worse or are still wrong, in about `room` bytes. Empty without per-row scores."""
    before, after = (read_jsonl(run.evals / f"{name}.jsonl") for name in ("before", "after"))
    rows = read_jsonl(run.held_out)
    ids = [[line["id"] for line in lines] for lines in (rows, before, after)]
    if not rows or any(other != ids[0] for other in ids) or not all("score" in line for line in (*before, *after)):
        return []
    scores = {line["score"] for line in (*before, *after)}
    top = 1 if all(0 <= score <= 1 for score in scores) else max(scores)
    titles = ("Mended", "Broke", "Still wrong") if scores <= {0, 1} else ("Better", "Worse", "Still short")
    better, worse, same = kinds = [Kind(title) for title in titles]
    left = dict.fromkeys(titles, room // len(kinds))
    by_change = sorted(
        zip(rows, before, after, strict=True), key=lambda trio: -abs(trio[2]["score"] - trio[1]["score"])
    )
    for row, old, new in by_change:
        if old["score"] == new["score"] == top:
            continue
        kind = better if new["score"] > old["score"] else worse if new["score"] < old["score"] else same
        kind.count += 1
        if len(kind.shown) < MAX_ROWS and left[kind.title] > 0:
            kind.shown.append(_clipped({"row": row, "attempts": [_attempt(old), _attempt(new)]}))
            left[kind.title] -= len(json.dumps(kind.shown[-1]))
    return kinds


def confusion(evaluation: dict[str, Any]) -> dict[str, Any] | None:
    """`columns` and a row of counts for each right label or, with many labels, the commonest `mistakes`."""
    if not (found := evaluation.get("confusion")):
        return None
    labels = sorted(
        {*found, *(label for given in found.values() for label in given)}, key=lambda label: (not label, label)
    )
    if len(labels) <= MAX_LABELS:
        rows = {gold: [found[gold].get(label, 0) for label in labels] for gold in sorted(found)}
        return {"columns": [label or NO_LABEL for label in labels], "rows": rows}
    wrong = {
        (gold, label or NO_LABEL): n for gold, given in found.items() for label, n in given.items() if label != gold
    }
    return {"mistakes": Counter(wrong).most_common(MAX_ROWS)}
