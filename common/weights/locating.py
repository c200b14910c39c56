"""What can be learned of a model without loading it, or importing torch."""

import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ..settings import Settings
from ..system.errors import UserError, first_line, log, some
from ..system.files import file_digest, read_json

ADAPTER_CONFIG = "adapter_config.json"
BASE_MARK = "adapter_base.json"
"""A file beside an adapter, with facts about its base model that PEFT's configuration has no field for."""
_MARKED_FILES = ("*.safetensors", "config.json", "tokenizer.json", "chat_template.*")
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def policy_folders(source: str) -> dict[str, Path]:
    """The policies of a folder that holds one subfolder for each."""
    root = Path(source)
    if not root.is_dir() or _is_model(root):
        return {}
    return {path.name: path for path in sorted(root.iterdir()) if _is_model(path)}


def _is_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or is_adapter(folder)


def is_adapter(source: str | Path) -> bool:
    return (Path(source) / ADAPTER_CONFIG).is_file()


def base_mark(adapter: str | Path) -> dict[str, Any]:
    file = Path(adapter) / BASE_MARK
    return read_json(file) if file.is_file() else {}


def base_of(adapter: str | Path) -> str:
    """The adapter's base model. One exported with the adapter is preferred, even if both have moved."""
    folder = Path(adapter)
    if (within := base_mark(folder).get("folder")) and (folder / within).is_dir():
        return str((folder / within).resolve())
    if not (base := read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")):
        raise UserError(f"{folder / ADAPTER_CONFIG} names no base. Fill in its base_model_name_or_path.")
    return str((folder / base).resolve()) if base.startswith("..") else base


def trained_base(adapter: str | Path) -> str:
    """The exact base that the adapter was trained on: a Hub revision, or a folder that is checked for changes."""
    base = base_of(adapter)
    if not Path(base).is_dir():
        revision = read_json(Path(adapter) / ADAPTER_CONFIG).get("revision")
        return f"{base}@{revision}" if revision and not Path(base).is_absolute() else base
    if marked := base_mark(adapter).get("sha256"):
        found = content_of(Path(base))
        if changed := sorted(name for name in marked | found if marked.get(name) != found.get(name)):
            raise UserError(
                f"The adapter {adapter} was trained on other weights than {base} holds now (changed: {some(changed)}). "
                f"Restore them, or name the folder that they are in as base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
    return base


def content_of(model: Path) -> dict[str, str]:
    """A hash of each file that affects the model's outputs."""
    return {file.name: cached_digest(file) for pattern in _MARKED_FILES for file in sorted(model.glob(pattern))}


def cached_digest(file: Path) -> str:
    stat = file.stat()
    return _hash(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@lru_cache(maxsize=1024)
def _hash(file: Path, *stamp: int) -> str:
    return file_digest(file)


def full_model(source: str) -> str:
    source = str(next(iter(policy_folders(source).values()), source))
    return trained_base(source) if is_adapter(source) else source


def name_and_revision(source: str) -> tuple[str, str | None]:
    """A Hub id may end in `@REVISION`."""
    name, _, revision = source.partition("@")
    return (source, None) if source.startswith(("/", ".", "~")) or Path(source).exists() else (name, revision or None)


def pinned(source: str) -> str:
    """A Hub id with the commit that it stands for now, so that it means the same weights later."""
    if not Path(source).exists():
        from huggingface_hub import hf_hub_download

        name, revision = name_and_revision(source)
        with suppress(Exception):  # The Hub client's errors share no base class. Loading will explain them.
            return f"{name}@{Path(hf_hub_download(name, 'config.json', revision=revision)).parent.name}"
    return source


def local_folder(source: str) -> Path | None:
    """The model's own folder, or that of its files in the Hub's cache."""
    if Path(source).is_dir():
        return Path(source)
    from huggingface_hub import errors, try_to_load_from_cache

    name, revision = name_and_revision(source)
    with suppress(errors.HFValidationError):
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def is_packed(source: str) -> bool:
    """Whether the model's weights, or those that an adapter was trained on, are in bitsandbytes' 4 bits."""
    source = str(next(iter(policy_folders(source).values()), source))
    if is_adapter(source):
        return bool(base_mark(source).get("quantize")) or is_packed(trained_base(source))
    folder = local_folder(source)
    config = read_json(folder / "config.json") if folder and (folder / "config.json").is_file() else {}
    return bool((config.get("quantization_config") or {}).get("load_in_4bit"))


def check_files(folder: Path | None, state: bool = False) -> None:
    """Reject truncated weight files, and with `state` optimiser files too. Only their headers are read."""
    for file in sorted(folder.iterdir()) if folder else ():
        fault = "it is not a whole archive" if state and file.suffix == ".pt" and not zipfile.is_zipfile(file) else ""
        try:
            if file.suffix == ".safetensors":
                safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            fault = first_line(error)
        if fault:
            raise UserError(f"{file} is damaged or was cut short ({fault}). Copy or download it again.")


def unknown_model(source: str, reason: str) -> UserError:
    return UserError(
        f"Cannot load the model '{source}' ({reason}). "
        "Give --model a Hub id that you can reach (OWNER/NAME), or a folder with config.json and safetensors."
    )


def model_files(name: str) -> Path | None:
    """A folder with the model's configuration and tokenizer. None, with a notice, if the Hub is out of reach."""
    path = Path(name).expanduser()
    run = (path / "run.json").exists() and not _is_model(path)
    source = full_model(str(path / "model" if run else path)) if path.exists() else name
    folder = Path(source)
    if not folder.exists():
        if source.startswith(("/", ".", "~")) or source.count("/") > 1:
            raise unknown_model(source, "there is no such folder")
        return _from_hub(source)
    if not (folder / "config.json").is_file():
        raise unknown_model(source, "it has no config.json")
    if not any(folder.glob("*.safetensors")):
        raise unknown_model(source, "it has no safetensors weights")
    check_files(folder)
    return folder


def _from_hub(source: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    name, revision = name_and_revision(source)
    try:
        cached = [try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", *_TEXT_FILES[:2])]
        if all(isinstance(file, str) for file in cached):
            return Path(str(cached[0])).parent
        for file in ("config.json", "tokenizer_config.json"):
            folder = Path(hf_hub_download(name, file, revision=revision)).parent
        for file in _TEXT_FILES:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file, revision=revision)
        return folder
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
    ) as error:
        raise unknown_model(source, first_line(error)) from error
    except Exception as error:  # The Hub client's errors share no base class.
        if "/" not in name or Path(name).parent.is_dir():
            raise unknown_model(name, "there is no such folder, and the Hub did not serve it") from error
        log.warning(f"The Hub did not serve {name}, so the model and the prompts' lengths are not checked.")
        return None


def prompt_limit(settings: Settings, generated: int, positions: int | None) -> tuple[int, str]:
    """The longest prompt that leaves room for `generated` tokens in the context, and advice on allowing more."""
    if not positions or positions - generated >= settings.max_prompt_tokens:
        return settings.max_prompt_tokens, "Raise max_prompt_tokens"
    lower = "eval.max_new_tokens" if (settings.eval.max_new_tokens or 0) > settings.max_new_tokens else "max_new_tokens"
    shared = f"The model reads {positions:,} tokens in all, and {generated:,} are kept for what follows the prompt"
    if generated >= positions:
        raise UserError(f"{shared}, which leaves no room for one. Lower {lower}.")
    return positions - generated, f"{shared}. Lower {lower}"


def token_counter(folder: Path) -> tuple[Callable[[list[str]], list[int]], int] | None:
    """A function that counts the tokens of texts, and an upper bound on the tokens that the chat template adds."""
    from tokenizers import Tokenizer

    tokenizer, config, *templates = (folder / name for name in _TEXT_FILES)
    template = next((file.read_text(encoding="utf-8") for file in templates if file.is_file()), None)
    template = template or (read_json(config).get("chat_template") if config.is_file() else None)
    if not template or not tokenizer.is_file():
        return None
    try:
        core = Tokenizer.from_file(str(tokenizer))
    except Exception as error:  # It raises no narrower class.
        raise unknown_model(str(folder), first_line(error)) from error
    core.no_truncation()
    core.no_padding()

    def count(texts: list[str]) -> list[int]:
        return [len(encoded) for encoded in core.encode_batch_fast(texts, add_special_tokens=False)]

    return count, count([str(template)])[0]
