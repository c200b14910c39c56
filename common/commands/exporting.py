"""What `export` does."""

from pathlib import Path

from ..resolving.precedence import Choice
from ..resolving.schema import validate
from ..resolving.yamltext import merge
from ..runs import trust, weights
from ..runs.collapse import refuse_collapsed
from ..runs.folder import RunFolder
from ..settings import Settings
from ..system.errors import UserError
from ..system.files import new_folder
from ..system.imports import importing_libraries
from .opening import given

DTYPES = ("float32", "bfloat16", "float16")

_FOR_LOADING = ("model", "dtype", "quantize", "image_size", "tile_size", "chat_template_kwargs")


def export(
    run: RunFolder, out: Path, choice: Choice, checkpoint: int | str | None, dtype: str, adapter: bool
) -> weights.Checkpoint:
    """Export a checkpoint. No recipe is built, so none of the user's code is run."""
    found = weights.checkpoint(run, checkpoint)
    if checkpoint is None:
        refuse_collapsed(run)
    if owner := run if run.owns(out.resolve()) else RunFolder.around(out):
        raise UserError(f"--out {out} is where the run {owner.path} writes, and would be lost. Name another folder.")
    if dtype not in DTYPES:
        raise UserError(f"dtype '{dtype}': choose from {', '.join(DTYPES)}.")
    if adapter and not weights.adapters(found.path):
        raise UserError(f"{run.path} holds full weights, and no adapter. Drop --adapter, or train with lora_rank.")
    stored, named = run.settings(), given(Settings, choice)
    tree = {name: stored[name] for name in _FOR_LOADING if name in stored}
    tree["trl"] = {"trust_remote_code": stored.get("trl", {}).get("trust_remote_code", False)}
    settings = validate(Settings, merge(tree, named))
    trust.check(run, settings.model_dump(mode="json"), [], named)
    weights.move_start(run, settings.model)
    weights.check_base(found.path)
    with new_folder(out.resolve()) as folder:
        with importing_libraries():
            from ..runs import export as writing

        writing.export(run, found, settings, folder, out.resolve(), dtype, adapter)
    return found
