"""What an export holds besides weights when an answer takes more than one prompt: the settings, and the user's code."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..settings import Settings, usercode, usermodules
from ..system.errors import UserError
from ..system.files import write_text
from .folder import RunFolder, as_yaml
from .outputs import paths_in

SETTINGS_FILE, CODE_FOLDER = "recipe.yaml", "user_code"
_FOR_ANSWERING = {
    *("seed", "parts", "method_hooks", "max_prompt_tokens", "max_new_tokens", "temperature", "top_p", "top_k", "eval"),
    *("constrain", "reply_pattern", "chat_template_kwargs", "image_size", "tile_size"),
}
"""Of the settings that every method has. The others are about the data, the training or the machine."""


@dataclass
class Bundle:
    code: dict[str, str | None] = field(default_factory=dict)
    """`method`, or a setting → its code in the export. None for a Python object, which has no file to copy."""
    imports_modules: bool = False
    """Whether some of that code is named as a module, so that its folder must be on `sys.path`."""


def needs_bundle(config: dict[str, Any]) -> bool:
    """Whether the method writes its prompts itself, as a team and a judge do, and has no one template for them."""
    return "prompt" not in config


def write_bundle(run: RunFolder, folder: Path) -> Bundle:
    """The code is copied as the run kept it, and none is run. The settings file names no code and no path."""
    bundle, config, record = Bundle(), run.stored_config(), run.record()
    kept = {entry["spec"]: entry for entry in record["code"]}
    for name, spec in ({"method": record["recipe"]} | run.settings()).items():
        if isinstance(spec, str) and spec in kept:
            bundle.code[name] = _copy_code(run, kept[spec], folder, name)
            bundle.imports_modules |= not usercode.file_of(spec) and bundle.code[name] is not None
    left_out = (Settings.model_fields.keys() - _FOR_ANSWERING) | (bundle.code.keys() - {"method"})
    write_text(folder / SETTINGS_FILE, as_yaml(_publishable({k: v for k, v in config.items() if k not in left_out})))
    return bundle


def _publishable(settings: dict[str, Any]) -> dict[str, Any]:
    """Without the paths of files, addresses, and the switch that turns the sandbox off."""

    def is_private(name: str, value: Any) -> bool:
        paths = map(Path, paths_in({name: value}))
        return name in ("isolate", "base_url") or any(
            path.suffix or path.parent != path.parent.parent for path in paths
        )

    return {
        name: _publishable(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if isinstance(value, dict) or not is_private(name, value)
    }


def _copy_code(run: RunFolder, entry: dict[str, Any], folder: Path, setting: str) -> str | None:
    """Copy a file with the modules that it imports. Returns its spec, relative to the export."""
    spec = entry["spec"]
    source, _, name = spec.rpartition(":")
    if not entry["path"]:
        return None if usercode.is_live(spec) else spec
    main, parts = Path(entry["path"]), source.split(".")
    if usercode.file_of(spec):
        root, target = main.parent, Path(CODE_FOLDER, setting)
        spec = f"{(target / main.name).as_posix()}:{name}"
    elif usermodules.is_library(parts[0]):
        return spec
    else:
        root, target = main.parents[len(parts) - (main.stem != "__init__")], Path(CODE_FOLDER)
    for file in (entry, *entry.get("helpers", ())):
        copy, kept = folder / target / Path(file["path"]).relative_to(root), run.path / file["copy"]
        # The run folder may be anyone's, so its record must not lead out of either folder.
        if not (copy.resolve().is_relative_to(folder.resolve()) and kept.resolve().is_relative_to(run.code.resolve())):
            raise UserError(f"{run.path}: run.json names the code {file['copy']} outside the run. Restore that file.")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(kept, copy)
    return spec
