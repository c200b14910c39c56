"""Which files a folder or a pattern stands for, and which of them are the rows of one split."""

import glob
import os
import re
from pathlib import Path

from ..system.errors import UserError, some, suggest
from ..system.files import holds_results

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_NOT_ROWS = ("dataset_info.json", "dataset_infos.json", "entity2id.json", "item_ids.json")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), "test"),
}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_pattern(source: str) -> bool:
    return bool(re.search(r"[*?[]", source))


def matches(source: str) -> list[Path]:
    """The file or folder of that name, or else those that match it as a pattern."""
    name = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(name):  # noqa: PTH110
        return [Path(name)]
    return sorted(map(Path, glob.glob(name, recursive=True))) if is_pattern(name) else []  # noqa: PTH207


def place_and_part(source: str) -> tuple[list[Path], str | None]:
    """The paths that a local source matches, and the split or sheet after its `@`."""
    if found := matches(source):
        return found, None
    name, _, part = source.rpartition("@")
    return matches(name) if name else [], part


def _under(places: list[Path]) -> list[Path]:
    """All files under these paths, skipping subfolders that are runs, comparisons or models."""
    files = {place for place in places if place.is_file()}
    for place in places:
        for folder, inner, names in os.walk(place):
            inner[:] = [name for name in inner if not holds_results(Path(folder, name))]
            files |= {file for name in names if (file := Path(folder, name)).is_file()}
    return sorted(files)


def files_of(source: str) -> list[Path]:
    """Every file of a source, including skipped ones. A Hub id or a built-in set has none."""
    return _under(place_and_part(source)[0])


def _split_of(relative: Path) -> str | None:
    """By the last word of its path that names one: `ARC-Easy-test.jsonl`, `train/part1.csv`, `myTestSet.csv`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", re.sub(r"(?i)(held|hold)[-_ ]out", "heldout", str(relative)))
    named = [word.lower().removesuffix("set").removesuffix("data") for word in words]
    return next((SPLITS[word] for word in reversed(named) if word in SPLITS), None)


def _of_split(source: str, files: dict[Path, Path], wanted: str, named: bool) -> list[Path]:
    groups: dict[str | None, list[Path]] = {}
    for file, relative in files.items():
        groups.setdefault(_split_of(relative), []).append(file)
    split, unnamed = SPLITS.get(wanted, wanted), groups.get(None, [])
    if named and split not in groups:
        raise UserError(f"{source} has no files of that split. {suggest(wanted, [*filter(None, groups), 'all'])}")
    if split in groups:
        return sorted(groups[split] + (unnamed if split == "train" and not named else []))
    if unnamed or len(groups) == 1:
        return unnamed or list(files)
    raise UserError(f"{source} has the splits {', '.join(map(str, groups))}. Name one, as {source}@SPLIT, or @all.")


def data_files(source: str, places: list[Path], part: str | None, split: str | None) -> tuple[list[Path], list[str]]:
    """The files to read, in name order, and the names of the skipped ones."""
    root = Path(os.path.commonpath([place if place.is_dir() else place.parent for place in places]))
    files = {file: file.relative_to(root) for file in _under(places) if suffix_of(file) not in _IMAGES}
    hidden = {file for file, path in files.items() if any(p.startswith((".", "~$", "__MACOSX")) for p in path.parts)}
    usable = [file for file in files if file not in hidden and file.name not in _NOT_ROWS]
    # Beside other data, a workbook is likely its source, and a text file its description.
    kinds = (SUFFIXES, WORKBOOKS, (".txt",))
    chosen = next(filter(None, ([file for file in usable if suffix_of(file) in kind] for kind in kinds)), None)
    if not chosen:
        others = f", only {some([str(path) for path in files.values()])}" if files else ""
        raise UserError(f"{source} holds no data file ({', '.join(SUFFIXES)}, .xlsx){others}. Name another folder.")
    if (wanted := part or split) and wanted != "all":
        chosen = _of_split(source, {file: files[file] for file in chosen}, wanted, bool(part))
    left = files.keys() - chosen - {file for file in hidden if suffix_of(file) not in SUFFIXES}
    return chosen, [str(files[file]) for file in sorted(left, key=lambda file: (suffix_of(file) not in SUFFIXES, file))]
