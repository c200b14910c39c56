"""The files that a run writes, by name. Nothing else in its folder is ever deleted, moved or replaced."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..system.files import CONFIGS, MODEL_NAMES, named

MARKER = "recipe_state.json"
"""Written last: a checkpoint without it was cut short."""
VALIDATION = "validation.json"
"""In `best/`: the evaluation that chose it."""
REPLACEMENT = ".replacement"
"""The run of an `--overwrite`, until it has finished."""
PARTS = ("rollouts", "checkpoints", "stages", "model", "best", "evals", "code", REPLACEMENT)
FILES = (
    *("config.yaml", "metrics.jsonl", "report.html", "evals/rows.jsonl", "evals/general.jsonl", "stages/*/pairs.jsonl"),
    *(
        f"evals/{name}.json{lines}"
        for name in ("before", "base", "after", "unconfined", "validation")
        for lines in ("", "l")
    ),
)
_TRAINER_STATE = (
    *(MARKER, "trainer_state.json", "training_args.bin", "README.md"),
    *("optimizer.pt", "optimizer*.bin", "optimizer_[0-9]*", "scheduler.pt", "scaler.pt", "rng_state*.pth"),
    "pytorch_model_fsdp*",
)


def numbered(folder: Path, pattern: str, suffix: str = "") -> list[Path]:
    """The paths named `pattern`-STEP, sorted by step. Others, such as `checkpoint-5-keep`, are the user's."""
    found = folder.glob(f"{pattern}-*{suffix}")
    steps = {path: path.name.removeprefix(f"{Path(pattern).name}-").removesuffix(suffix) for path in found}
    return sorted((path for path, step in steps.items() if step.isdecimal()), key=lambda path: int(steps[path]))


def saved_model(folder: Path, policies: Sequence[str], more: Sequence[str] = ()) -> list[Path]:
    """The files of the model in `folder`, or those of each policy if it has several."""
    inner = [] if named(folder, CONFIGS) else policies
    return named(folder, [*more, *MODEL_NAMES, *(f"{policy}/{name}" for policy in inner for name in MODEL_NAMES)])


def saved_best(folder: Path, policies: Sequence[str]) -> list[Path]:
    return saved_model(folder, policies, [VALIDATION])


def saved_checkpoint(folder: Path, policies: Sequence[str]) -> list[Path]:
    """A checkpoint's files, with the completion marker first, so that it is deleted first."""
    return sorted(saved_model(folder, policies, _TRAINER_STATE), key=lambda path: path.name != MARKER)


def all_saved(root: Path, policies: Sequence[str], written: Sequence[str]) -> list[Path]:
    """Every file that training wrote, except `run.json`. `written` lists the stage files without a fixed name."""
    found = [*named(root, FILES), *numbered(root, "rollouts/step", ".jsonl")]
    for folder in (*numbered(root, "checkpoints/*/checkpoint"), *root.glob("stages/*/state")):
        found += saved_checkpoint(folder, policies)
    for folder in (root / "best", *numbered(root, "stages/*/best")):
        found += saved_best(folder, policies)
    found += [file for suffix in (".json", ".jsonl") for file in numbered(root, "evals/after", suffix)]
    kept = (*numbered(root, "stages/*/good"), *numbered(root, "stages/finished/step"))
    for folder in (root / "model", *root.glob("stages/*/model"), *kept):
        found += saved_model(folder, policies)
    copies = (folder for folder in root.glob(f"code/{'[0-9a-f]' * 12}") if not folder.is_symlink())
    found += [file for folder in copies for file in folder.rglob("*.py")]
    found += [file for file in (root / "stages").rglob("*") if str(file.relative_to(root)) in written]
    return list(dict.fromkeys(found))


def remove(paths: Iterable[Path], root: Path) -> None:
    """Delete `paths`, and the folders within `root` that this leaves empty. A symlink to a folder stays."""
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            remove(list(path.iterdir()), root)
        else:
            path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in path.relative_to(root).parents[:-1]:
                (root / folder).rmdir()
