"""Short names for sources, which sources are parts of one task, and which task a further source belongs to."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath

from .fitting import Profile
from .folders import SPLITS, SUFFIXES, WORKBOOKS
from .sources import BUILTIN

FEW_ROWS = 20
"""Fewer answers than this do not show that a file is a task of its own."""
_FILE_SUFFIX = re.compile(rf"(?i)({'|'.join(map(re.escape, (*SUFFIXES, *WORKBOOKS, '.txt')))})(\.gz)?$")


def _path_of(source: str) -> list[str]:
    """The parts of a source's path, without its suffix, its split, and characters that a setting's name cannot hold."""
    place = re.sub(r"@[^/]*$", "", source.removeprefix(BUILTIN))
    parts = PurePath(_FILE_SUFFIX.sub("", place)).parts[: 1 if source.startswith(BUILTIN) else None]
    return [name for part in parts if (name := re.sub(r"[^\w -]+", "_", part).strip("_"))] or ["data"]


def file_names(sources: Sequence[str]) -> list[str]:
    """Each source's stem. Namesakes go by their folders, or else are numbered."""
    paths = list(map(_path_of, sources))
    stems = Counter(path[-1] for path in paths)
    names = [path[-1] if stems[path[-1]] == 1 else path[-2:][0] for path in paths]
    taken = Counter(names)
    return [name if taken[name] == 1 else f"{paths[place][-1]}-{place + 1}" for place, name in enumerate(names)]


def subject_of(source: str) -> str:
    """What a source is named after, without its split and its shard's number: `sums` for `sums-train-02.csv`."""
    for part in reversed(_path_of(source)):
        words = [word for word in re.findall(r"[^\W\d_]+", part.lower()) if word not in (*SPLITS, "of")]
        if words:
            return " ".join(words)
    return ""


def _share(answers: Counter[str], known: Counter[str]) -> float:
    return sum(count for answer, count in answers.items() if answer in known) / max(1, answers.total())


def _same_task(one: Profile, other: Profile, named_alike: bool) -> bool:
    kinds, alike = {one.kind, other.kind}, one.columns == other.columns
    overlap = max(_share(one.answers, other.answers), _share(other.answers, one.answers))
    if kinds == {"choice"} or kinds == {"choice", "text"}:
        fragment = any(len(file.answers) < 2 or file.answers.total() < FEW_ROWS for file in (one, other))
        return overlap >= (0.2 if alike else 0.5) or (alike and (named_alike or fragment))
    if kinds == {"json"}:
        return overlap >= 0.5 or (alike and named_alike)
    if len(kinds) == 1:
        return True
    # A part can be too small or too uniform to show its kind, as one that holds a single class number is.
    small = min(one.answers.total(), other.answers.total()) < FEW_ROWS
    numbered = kinds == {"choice", "math"} and overlap >= 0.9
    return alike and (numbered or (named_alike and ((kinds == {"math", "text"} and small) or "unknown" in kinds)))


def group_files(sources: Sequence[str], profiles: Sequence[Profile]) -> list[list[int]]:
    """The places of each task's sources, in the order of their first ones."""
    subjects, groups = list(map(subject_of, sources)), list[list[int]]()
    for place, profile in enumerate(profiles):
        joined = [
            group
            for group in groups
            if any(_same_task(profile, profiles[other], subjects[place] == subjects[other]) for other in group)
        ]
        groups = [group for group in groups if group not in joined] + [sorted([place, *sum(joined, [])])]  # noqa: RUF017
    return sorted(groups)


def fitting_tasks(profile: Profile, tasks: Mapping[str, Profile]) -> list[str]:
    """The tasks that a file's rows could belong to. All of them, where the rows do not say."""
    shares = {name: _share(profile.answers, task.answers) for name, task in tasks.items()}
    of_kind = [name for name, task in tasks.items() if task.kind == profile.kind]
    if (best := max(shares.values())) >= (0.9 if profile.kind == "math" and of_kind else 0.5):
        return [name for name, share in shares.items() if share == best] + of_kind * (profile.kind == "math")
    if profile.kind in ("math", "options", "json") and of_kind:
        return of_kind
    worded = [name for name, task in tasks.items() if task.kind not in ("math", "options")]
    worded = worded or [name for name, task in tasks.items() if task.kind != "math"]
    return worded if worded and profile.kind != "math" else list(tasks)
