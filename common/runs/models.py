"""The models that a run uses besides the one that it trains: judges, teachers and reward models."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..grading import rewards
from ..grpo.mixture import members_of
from ..recipe import Recipe
from ..resolving.yamltext import flatten
from ..settings import usercode
from ..system.errors import UserError
from ..weights import fingerprint
from . import weights
from .folder import RunFolder
from .outputs import paths_in


def other_models(recipe: Recipe) -> dict[str, str]:
    """A hash of each such model, keyed by the setting that names it. None of the user's code is run."""
    found = {}
    for name, value in flatten(recipe.settings.model_dump(mode="json", exclude={"model"})).items():
        folders = [RunFolder(Path(path)) for path in paths_in({name: value})]
        models = [str(run.model if run.exists() else run.path) for run in folders]
        if held := [model for model in models if weights.is_model(model)]:
            found[name] = " ".join(map(weights.identity, held))
    if (teacher := recipe.settings.distill.model) not in ("", "tiny") and not Path(teacher).is_absolute():
        found |= {"distill.model": commit} if "@" in (commit := fingerprint.of_source(teacher)) else {}
    return found | dict(pair for member in members_of(recipe) for pair in _rewards_without_a_folder(member))


def _rewards_without_a_folder(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """Fingerprints of the reward models that are on the Hub, or were passed as Python objects."""
    specs = getattr(recipe.settings, "reward", None)
    for spec in specs if isinstance(specs, list) else ():
        kind, source = rewards.kind_of(spec)
        name = f"--reward {usercode.stored(spec)}"
        if kind == rewards.RUBRIC and not recipe.settings.judge.base_url:
            kind, source, name = rewards.MODEL, recipe.settings.judge.model, "judge.model"
        if kind == rewards.MODEL and not Path(source).is_absolute():
            if "@" in (commit := fingerprint.of_source(source)):
                yield name, commit
        elif usercode.is_live(spec):
            with suppress(UserError):  # It was not passed to this process.
                given = usercode.load(spec, "--reward")
                if hasattr(model := given.model if isinstance(given, rewards.Classifier) else given, "state_dict"):
                    yield name, fingerprint.of_module(model)
