"""Reading saved model outputs for `eval --predictions`, and matching them to their rows."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from ..data.text import Broken, json_records
from ..system.errors import UserError, log, some
from ..task import Output, Problem


def read_predictions(path: Path, problems: Sequence[Problem]) -> list[Output]:
    """One output for each problem: by id where the lines have ids, and otherwise in order."""
    outputs = []
    for place, record in json_records(path):
        if isinstance(record, Broken):
            raise UserError(f"{path}, {place}: {record}")
        texts = record.get("outputs") if isinstance(record, dict) else None
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise UserError(f'{path}, {place}: write each line as {{"outputs": ["text", ...]}}.')
        outputs.append(record)
    if len(outputs) != (count := len(problems)):
        raise UserError(f"{path} has {len(outputs):,} lines for {count:,} data rows. Give one line per row, in order.")
    return _by_id(path, outputs, problems)


def _by_id(path: Path, outputs: list[Output], problems: Sequence[Problem]) -> list[Output]:
    def plain(name: object) -> str:
        return re.sub(r"^(\d+)\.0$", r"\1", str(name).strip())

    wanted, given = [plain(p.id) for p in problems], [None if o.get("id") is None else plain(o["id"]) for o in outputs]
    if all(name in (None, row_id) for name, row_id in zip(given, wanted, strict=True)):
        return outputs
    if Counter(given) != Counter(wanted) and wanted == [str(number + 1) for number in range(len(wanted))]:
        # The rows have no ids, so the lines may go by another of their columns, or by their positions from 0.
        cells = [getattr(problem, "columns", {}) for problem in problems]
        others = [[plain(row.get(name)) for row in cells] for name in cells[0]]
        others.append([str(number) for number in range(len(wanted))])
        wanted = next((ids for ids in others if Counter(ids) == Counter(given)), wanted)
    if Counter(given) == Counter(wanted):
        if len({(name, p.identity()) for name, p in zip(wanted, problems, strict=True)}) > len(set(wanted)):
            raise UserError(f"{path} is not in the data's order, and different rows share an id. Put it in order.")
        queues: dict[str | None, deque[Output]] = {}
        for name, output in zip(given, outputs, strict=True):
            queues.setdefault(name, deque()).append(output)
        log.info(f"The lines of {path} are matched to the rows by id.")
        return [queues[name].popleft() for name in wanted]
    missing = list(Counter(wanted) - Counter(filter(None, given)))
    raise UserError(
        f"{path} has no line with the id {some(missing)}. Give every line the id of its row, "
        "name the data's id column with --set columns.id=NAME, or leave all ids out to match the lines in order."
    )
