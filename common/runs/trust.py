"""A run folder may come from anyone, so code and addresses that only its configuration names are not trusted.

The user's cache remembers what they named themselves. Anything else in a stored configuration that could run code,
or send their key somewhere, is refused until they name it once.
"""

import json
import os
import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from pydantic import BaseModel

from ..episodes.config import anchored_tool
from ..recipe import Recipe
from ..resolving.yamltext import SettingsTree, flatten, merge, nested
from ..settings import Settings, TrlSettings, usercode
from ..settings.mcp_spec import MCP
from ..settings.teacher import AUTO, DEFAULT_KEY, JudgeSettings, key_variable
from ..settings.usercode import is_live
from ..system.errors import UserError
from ..system.files import cache_folder, digest, file_digest
from .code import name_in, source_files
from .folder import RunFolder

_objects: dict[str, dict[str, Any]] = {}
"""A run's id → its settings that hold objects of this process."""


@runtime_checkable
class _Endpoint(Protocol):
    base_url: str | None
    api_key_env: str | None


def _marker(*key: object) -> Path:
    return cache_folder() / "named" / digest(*key)


def _remember(marker: Path) -> None:
    with suppress(OSError):  # Without a cache, the user names it each time.
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()


def _in_run(run: RunFolder, *key: object) -> Path:
    return _marker(run.record()["id"], str(run.path), *key)


def _code_markers(spec: str, run: RunFolder) -> Iterator[Path]:
    """Marker files that approve code: this exact content, or any later edit of a file that this run trained with."""
    files = source_files(spec)
    name = spec if spec.startswith(MCP) else name_in(spec)  # Every word of a command matters.
    in_folder = files if spec.startswith(MCP) else files[:1]
    if file := next(iter(files), None):
        yield _marker(str(file), name, *map(file_digest, files))
    if not any(path.is_relative_to(run.path) for path in in_folder):
        yield _in_run(run, str(file or spec), name)


def _switches(settings: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """The settings that turn a safety check off, each with its value and its effect."""
    for name, value in settings.items():
        if name.endswith("remote_code") and value:
            yield name, value, "run a model's own code"
        elif name == "sandbox.isolate" and not value:
            yield name, value, "run model-written programs outside the sandbox"


def _addresses(value: Any, prefix: str = "") -> Iterator[tuple[dict[str, str], str, str]]:
    """Each server that private data would go to: the settings that select it, the key's variable, and what is sent."""
    if isinstance(value, TrlSettings):
        if value.vllm_server_base_url != TrlSettings().vllm_server_base_url and os.environ.get("VLLM_API_KEY"):
            yield {f"{prefix}vllm_server_base_url": value.vllm_server_base_url}, "VLLM_API_KEY", "VLLM_API_KEY"
    elif isinstance(value, _Endpoint) and value.base_url:
        chosen, key = {f"{prefix}base_url": value.base_url}, value.api_key_env or ""
        if key == AUTO and os.environ.get(DEFAULT_KEY):
            yield chosen, DEFAULT_KEY, key_variable(value.base_url, key) or "rows"
        elif key != AUTO and os.environ.get(key):
            yield chosen | {f"{prefix}api_key_env": key}, key, key
        elif isinstance(value, JudgeSettings):  # The folder may name any of the user's files as the rubric.
            yield chosen, "", "rubric file"
    if isinstance(value, BaseModel | dict | list | tuple):
        inner: Iterable[Any] = enumerate(value) if isinstance(value, list | tuple) else dict(value).items()
        for name, item in inner:
            yield from _addresses(item, f"{prefix}{name}.")


def remember(recipe: Recipe, run: RunFolder) -> None:
    """Mark the code and servers in these settings as approved for `run`, since the user is training with them."""
    for spec in recipe.all_user_code():
        for marker in _code_markers(spec, run):
            _remember(marker)
    settings = flatten(recipe.settings.model_dump())
    for name, value, _ in _switches(settings):
        _remember(_in_run(run, name, value))
    for chosen, key, _ in _addresses(recipe.settings):
        _remember(_address_marker(run, chosen, key))
    _objects[run.record()["id"]] = {name: value for name, value in settings.items() if usercode.stored(value) != value}


def objects_of(run: RunFolder) -> SettingsTree:
    """The Python objects that this process trained `run` with, as settings, so that no namesake takes their place."""
    stored, known = flatten(run.settings()), _objects.get(run.record()["id"], {})
    return reduce(
        merge, (nested(name, value) for name, value in known.items() if usercode.stored(value) == stored.get(name)), {}
    )


def _address_marker(run: RunFolder, chosen: dict[str, str], key: str) -> Path:
    name, address = next(iter(chosen.items()))
    return _in_run(run, name, (address, key))


def _refusal(run: RunFolder, deed: str, words: str) -> UserError:
    return UserError(
        f"{run.path} would {deed}, which you have not asked for on this machine. A run folder may come from anyone. "
        f"If you have checked it, ask once: {words}"
    )


def check_code(spec: str, run: RunFolder, named: bool, words: str) -> None:
    """Refuse code that the user has neither `named` nor approved before. `words` tells them how to approve it."""
    file = None if spec.startswith(MCP) else usercode.file_of(spec)
    if is_live(spec) or (file and not file.exists()):  # Neither can run anything of a stranger's.
        return
    markers = list(_code_markers(spec, run))
    if not (named or any(marker.exists() for marker in markers)):
        raise _refusal(run, f"{'use the server' if spec.startswith(MCP) else 'run the code'} {spec}", words)
    for marker in markers:
        _remember(marker)


def _listed(value: Any) -> list[str]:
    specs = [spec for spec in (value if isinstance(value, list) else [value]) if isinstance(spec, str)]
    return [anchored_tool(spec) if spec.startswith(MCP) else usercode.anchored(spec) for spec in specs]


def check(run: RunFolder, settings: dict[str, Any], code: Iterable[str], given: dict[str, Any]) -> None:
    """Refuse code and unsafe settings that come only from `run`. `given` holds the settings that the user wrote."""
    settings, given = flatten(settings), flatten(given)
    named = {spec for value in given.values() for spec in _listed(value)}
    for spec in code:
        setting = next((name for name, value in settings.items() if spec in _listed(value)), "SETTING")
        rewards = [word for reward in _listed(settings.get("reward")) for word in ("--reward", reward)]
        words = rewards if setting == "reward" else ["--set", f"{setting}={spec}"]
        if setting == "tools" and (len(tools := _listed(settings["tools"])) > 1 or spec.startswith(MCP)):
            words = ["--set", f"tools={json.dumps(tools, ensure_ascii=False)}"]
        check_code(spec, run, spec in named, f"add {shlex.join(words)}")
    for name, value, deed in _switches(settings):
        marker = _in_run(run, name, value)
        if name not in given and not marker.exists():
            raise _refusal(run, deed, f"add --set {name}={str(value).lower()}")
        _remember(marker)


def check_addresses(run: RunFolder, settings: Settings, given: dict[str, Any]) -> None:
    """Refuse to send an API key if the server or the key's variable comes only from `run`."""
    written = flatten(given)
    for chosen, key, what in _addresses(settings):
        marker = _address_marker(run, chosen, key)
        named = all(any(f"{name}.".startswith(f"{section}.") for section in written) for name in chosen)
        if not (named or marker.exists()):
            words = shlex.join(word for name, value in chosen.items() for word in ("--set", f"{name}={value}"))
            raise _refusal(run, f"send your {what} to {next(iter(chosen.values()))}", f"add {words}")
        _remember(marker)
