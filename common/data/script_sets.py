"""Hub datasets that come with a loading script, which `datasets` no longer runs. Their data files are read instead."""

import re
from typing import Any

from ..system.errors import UserError, suggest

APPS, LIVECODEBENCH = "codeparrot/apps", "livecodebench/code_generation_lite"
SCRIPT_SETS = (APPS, LIVECODEBENCH)
_DIFFICULTIES = ("introductory", "interview", "competition")
_PARTS = ["test.jsonl", *(f"test{number}.jsonl" for number in range(2, 7))]
"""What each release of LiveCodeBench added."""
_RELEASES = {
    "release_latest": _PARTS,
    **{f"release_v{last}": _PARTS[:last] for last in range(1, 7)},
    **{f"v{last}": _PARTS[last - 1 : last] for last in range(1, 7)},
    **{f"v{first}_v{last}": _PARTS[first - 1 : last] for last in range(2, 7) for first in range(1, last)},
}


def data_files(repo: str, config: str | None) -> dict[str, list[str]]:
    """Each split's files, under the configuration names that the script has."""
    known = ["all", *_DIFFICULTIES] if repo == APPS else list(_RELEASES)
    if (config := config or known[0]) not in known:
        raise UserError(f"{repo} has no configuration '{config}'. {suggest(config, known)}")
    return {"train": ["train.jsonl"], "test": ["test.jsonl"]} if repo == APPS else {"test": _RELEASES[config]}


def load_script_set(repo: str, config: str | None, split: str | None, preferred: str) -> Any:
    """One split, or a slice such as `test[:500]`. Only its own files are fetched, since they are gigabytes."""
    import datasets
    from huggingface_hub import hf_hub_download

    files = data_files(repo, config)
    split = split or (preferred if preferred in files else "test")
    paths = {}
    for name in re.findall(r"(?:^|\+)\s*(\w+)", split):
        if name not in files:
            raise UserError(f"{repo} has no split '{name}'. It has: {', '.join(files)}.")
        paths[name] = [hf_hub_download(repo, file, repo_type="dataset") for file in files[name]]
    rows = datasets.load_dataset("json", data_files=paths, split=split)
    return rows.filter(lambda level: level == config, input_columns="difficulty") if config in _DIFFICULTIES else rows
