"""Whether a teacher can score the student's tokens, found before any weights load."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ..recipe import Recipe
from ..runs.folder import RunFolder
from ..system.errors import UserError, first_line
from ..system.files import read_json
from ..weights.locating import model_files, policy_folders


def check_teacher_model(recipe: Recipe, model: str, rows: list[Any], prompt: int, chat: Callable[[str], Any]) -> None:
    """`prompt` is the longest prompt's length. `chat` loads a model's `Chat`, where its files do not suffice."""
    settings, teacher = recipe.settings, recipe.settings.distill.model
    if not (settings.distill.enabled and teacher) or teacher == model == "tiny":
        return
    run = RunFolder(Path(teacher))
    try:
        held = policy_folders(str(run.trained_model()) if run.exists() else teacher)
        folder = None if teacher == "tiny" else model_files(teacher)
    except UserError as error:
        raise UserError(f"--distill {teacher}: {str(error).replace('--model', '--distill')}") from error
    if held and (missing := [name for name in recipe.method.policies() if name not in held]):
        raise UserError(f"--distill {teacher} has no policy {missing[0]}. Name the folder of one of {', '.join(held)}.")
    student = None if model == "tiny" else model_files(model)
    if not (folder or teacher == "tiny") or not (student or model == "tiny"):
        return  # The Hub is out of reach.

    ours, theirs = _vocabulary(student, lambda: chat(model)), _vocabulary(folder, lambda: chat(teacher))
    if differing := {token for token, _ in ours.items() ^ theirs.items()}:
        raise UserError(
            f"--distill {teacher} has another vocabulary than {model} ({len(theirs):,} and {len(ours):,} tokens, of "
            f"which {len(differing):,} differ), so it cannot score the student's tokens. Take a teacher of the "
            "student's family, or let it write replies with `predict` and train on those with --demonstrations."
        )
    if folder is None:
        return
    config = read_json(folder / "config.json")
    positions = (config | (config.get("text_config") or {})).get("max_position_embeddings")
    if positions and (needed := prompt + recipe.task.generated_tokens()) > positions:
        raise UserError(
            f"--distill {teacher} reads {positions:,} tokens, and a prompt with its reply may have {needed:,}. "
            "Lower max_new_tokens or max_prompt_tokens, or take another teacher."
        )
    parts = (part for row in rows for message in recipe.task.conversation(row) for part in message.parts)
    if "vision_config" not in config and not all(isinstance(part, str) for part in parts):
        raise UserError(f"The data has images, but --distill {teacher} reads text only. Take a teacher that sees them.")


def _vocabulary(folder: Path | None, chat: Callable[[], Any]) -> dict[str, int]:
    if not (folder and (folder / "tokenizer.json").is_file()):
        return chat().tokenizer.get_vocab()
    try:
        return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # It raises no narrower class.
        raise UserError(f"Cannot read {folder / 'tokenizer.json'} ({first_line(error)}). Copy it again.") from error
