"""Merged weights that transformers and vLLM load."""

from pathlib import Path

from ..files import replacing_folder
from ..model.loading import load_chat, load_model, policy_folders, save_merged
from ..settings import Settings


def export(model: Path, settings: Settings, out: Path) -> None:
    """A run with several policies gives a subfolder for each."""
    chat = load_chat(str(model), settings)
    with replacing_folder(out) as folder:
        for name, source in (policy_folders(str(model)) or {"": model}).items():
            save_merged(load_model(str(source), settings), chat, folder / name)
