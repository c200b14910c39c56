"""`train`, `evaluate`, `predict`, `compare` and `load`. They do what the commands do, and raise where those exit.

Any setting is a keyword. A section is a dict, as in `eval={"limit": 100}`.
"""

import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from . import recipes
from .common.commands import comparing, evaluating, exporting, keywords, training
from .common.commands.catalog import Catalog
from .common.commands.keywords import Data, PathLike
from .common.episodes.mcp_client import closing_servers
from .common.evaluation.subject import Endpoint, Subject
from .common.recipe import Recipe
from .common.resolving.precedence import Choice
from .common.runs import weights
from .common.runs.compare.arms import Variants
from .common.runs.folder import RunFolder
from .common.runs.report.display import show_result
from .common.settings import usercode
from .common.system.errors import UserError, log
from .common.system.files import cache_folder
from .common.system.progress import is_first_process, take_over_output

CATALOG = Catalog(recipes.names, recipes.find)

_TRAINING = threading.RLock()
"""The trainers keep their generators and their state in globals, so calls from several threads take turns."""

Method = str | type[Recipe]
"""A built-in method's name, `FILE.py:CLASS`, or the class itself."""
Reward = str | Callable[..., Any]
Checkpoint = int | Literal["best", "last"]
Json = dict[str, Any]


def _name(method: Method) -> str:
    return method if isinstance(method, str) else usercode.register(method)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _show_notices() -> None:
    """Send notices to standard error, unless the caller has given our logger a handler."""
    if not log.handlers:
        take_over_output(verbose=True)


def _saved_choice(settings: Json) -> Choice:
    """The keywords as a `Choice`. Rows in memory are saved in the cache, where a resumed run finds them."""
    _show_notices()
    return keywords.choice(settings, cache_folder() / "rows")


@contextmanager
def _temporary_choice(settings: Json, data: Data | None) -> Iterator[Choice]:
    _show_notices()
    with tempfile.TemporaryDirectory() as folder, closing_servers():
        yield keywords.choice(settings, Path(folder), data)


def _evaluate(subject: Subject, choice: Choice, limit: int | None, out: PathLike | None, overwrite: bool) -> Json:
    if limit is not None and limit < 1:
        raise UserError("limit must be 1 or more.")
    limit = limit or evaluating.row_limit(subject.recipe, choice)
    return subject.evaluate(choice.rows, limit, _path(out), overwrite=overwrite)


class Run:
    """A run folder. Its model is loaded on first use, and stays loaded until the folder changes."""

    def __init__(
        self, path: PathLike, checkpoint: Checkpoint | None = None, method: Method | None = None, **settings: Any
    ) -> None:
        self._folder = RunFolder(Path(path))
        self._folder.record()
        self._checkpoint, self._method, self._settings = checkpoint, method, settings
        self._subject: Subject | None = None
        self._seen: object = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def record(self) -> Json:
        """`run.json`: the status, the warnings, and where the run came from."""
        return self._folder.record()

    @property
    def settings(self) -> Json:
        return self._folder.settings()

    @property
    def warnings(self) -> list[str]:
        return self.record["warnings"]

    def history(self) -> list[Json]:
        """The logged metrics, one dict per stage and step."""
        return self._folder.history()

    def evaluation(self, name: Literal["base", "before", "after", "unconfined", "validation"] = "after") -> Json:
        """A stored evaluation, as `eval --json` prints it."""
        if (found := self._folder.evaluation(name)) is None:
            held = [file.stem for file in sorted(self._folder.evals.glob("*.json"))]
            raise UserError(f"{self.path} has no evaluation '{name}'. It has: {', '.join(held) or 'none yet'}.")
        return found

    def _open(self, choice: Choice) -> Subject:
        if self._subject is None or self._seen != self._state():
            self._subject = None  # Its weights go before the next ones load.
            method = None if self._method is None else _name(self._method)
            self._subject = evaluating.subject(CATALOG, method, choice, self.path, None, self._checkpoint)
            self._seen = self._state()
        return self._subject

    def _state(self) -> object:
        return self.record | {"seconds": 0}, self.settings, self._subject and weights.stamp(self._subject.model)

    def evaluate(
        self,
        data: Data | None = None,
        *,
        limit: int | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
    ) -> Json:
        """Score `data`, or else the run's test rows."""
        with _temporary_choice(self._settings, data) as choice:
            return _evaluate(self._open(choice), choice, limit, out, overwrite)

    def predict(self, data: Data, *, out: PathLike | None = None, overwrite: bool = False) -> list[Json]:
        """Each row with the model's answer, as the command `predict` writes them."""
        with _temporary_choice(self._settings, data) as choice:
            return self._open(choice).predict(choice.rows, _path(out), overwrite)

    def export(
        self, out: PathLike, *, dtype: Literal["float32", "bfloat16", "float16"] = "float32", adapter: bool = False
    ) -> Path:
        """Write merged weights, or the adapter alone, to a new folder."""
        loading = {name: value for name, value in self._settings.items() if name.partition(".")[0] in ("model", "trl")}
        exporting.export(self._folder, Path(out).expanduser(), _saved_choice(loading), self._checkpoint, dtype, adapter)
        return Path(out)


def load(run: PathLike, *, checkpoint: Checkpoint | None = None, method: Method | None = None, **settings: Any) -> Run:
    """Open a run folder. Code that only the folder names is not run: name it here, as `method` or as a setting."""
    return Run(run, checkpoint, method, **settings)


def train(
    method: Method,
    *,
    data: Data | None = None,
    eval_data: Data | None = None,
    validation_data: Data | None = None,
    model: PathLike | None = None,
    reward: Reward | Sequence[Reward] | None = None,
    with_: str | Sequence[str] | None = None,
    preset: str | None = None,
    variant: str | None = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Run:
    """Run a method's stages into the folder `out`, with an evaluation before and after."""
    rows = {"data": data, "eval_data": eval_data, "validation_data": validation_data}
    chosen = {"model": model, "reward": reward, "with_": with_, "preset": preset, "variant": variant, "config": config}
    with _TRAINING, closing_servers():
        choice = _saved_choice(settings | rows | chosen)
        work = training.training(CATALOG, _name(method), choice, _path(out), resume, overwrite)
        work.start()
    if is_first_process():
        show_result(work.run)
    # Another call may come to use these objects' names, so the run holds on to the objects themselves.
    live = {name: value for name, value in (settings | {"reward": reward}).items() if keywords.is_live(value)}
    return Run(work.run.path, None, method, **live)


def evaluate(
    method: Method,
    *,
    data: Data | None = None,
    model: PathLike | None = None,
    run: Run | PathLike | None = None,
    checkpoint: Checkpoint | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    predictions: PathLike | None = None,
    limit: int | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    reward: Reward | Sequence[Reward] | None = None,
    with_: str | Sequence[str] | None = None,
    preset: str | None = None,
    variant: str | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> Json:
    """Score a model, a run, a model behind `base_url`, or saved text. Returns what `eval --json` prints."""
    if predictions and (run or model):
        raise UserError("Give only one of run, model and predictions.")
    chosen = {"reward": reward, "with_": with_, "preset": preset, "variant": variant, "config": config}
    folder = run.path if isinstance(run, Run) else _path(run)
    endpoint = Endpoint(base_url, api_key_env) if base_url else None
    with _temporary_choice(settings | chosen, data) as choice:
        choice = replace(choice, flags=choice.flags | ({"eval_data": choice.rows} if choice.rows else {}))
        subject = evaluating.subject(
            CATALOG, _name(method), choice, folder, keywords.plain(model, []), checkpoint, endpoint
        )
        if predictions:
            return subject.evaluate(choice.rows, limit, _path(out), _path(predictions), overwrite)
        return _evaluate(subject, choice, limit, out, overwrite)


def predict(
    method: Method,
    *,
    data: Data,
    model: PathLike | None = None,
    base_url: str | None = None,
    api_key_env: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    preset: str | None = None,
    variant: str | None = None,
    config: PathLike | None = None,
    **settings: Any,
) -> list[Json]:
    """Each row with the answer of a model, here or behind `base_url`. For a run, use `load(run).predict`."""
    endpoint = Endpoint(base_url, api_key_env) if base_url else None
    with _temporary_choice(settings | {"preset": preset, "variant": variant, "config": config}, data) as choice:
        subject = evaluating.subject(CATALOG, _name(method), choice, None, keywords.plain(model, []), None, endpoint)
        return subject.predict(choice.rows, _path(out), overwrite)


def compare(
    method: Method | Run | PathLike,
    *others: Method | Run | PathLike,
    data: Data | None = None,
    eval_data: Data | None = None,
    validation_data: Data | None = None,
    model: PathLike | None = None,
    variants: Sequence[str] | Mapping[str, Json] | None = None,
    seeds: int = 3,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    match: str = "steps",
    reward: Reward | Sequence[Reward] | None = None,
    with_: str | Sequence[str] | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Json:
    """Compare a method with its baselines, several methods, or finished runs. Returns what `compare.json` holds.

    `variants` may map each name to further settings. A name that the method does not know is then a new variant.
    """
    rows = {"data": data, "eval_data": eval_data, "validation_data": validation_data}
    chosen = {"model": model, "reward": reward, "with_": with_, "preset": preset, "config": config}
    sweeps = {
        key: [value if isinstance(value, str) else json.dumps(value) for value in keywords.plain(list(values), [])]
        for key, values in (sweep or {}).items()
    }
    names: Variants = variants.split(",") if isinstance(variants, str) else list(variants or ())
    with _TRAINING, closing_servers():
        if isinstance(variants, Mapping):
            names = {name: _saved_choice(further) for name, further in variants.items()}
        choice = _saved_choice(settings | rows | chosen)
        named = keywords.plain([item.path if isinstance(item, Run) else item for item in (method, *others)], [])
        if comparing.names_runs(CATALOG, named):
            training_options = choice.has_settings or bool(names or sweeps) or (seeds, match) != (3, "steps")
            return comparing.compare_runs(named, training_options, _path(out), overwrite)
        contest = comparing.contest(CATALOG, named, choice, names, seeds, _path(out), sweeps, match)
        return comparing.compare(contest, overwrite)
