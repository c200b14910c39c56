"""The arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from ..evaluation.subject import Endpoint
from ..recipe import Recipe
from ..resolving.parts import Selection
from ..resolving.precedence import Choice
from ..resolving.presets import presets, variants
from ..resolving.schema import fields
from ..system.errors import UserError


def _methods(context: typer.Context) -> list[str]:
    """The command line keeps its `Catalog` in the context."""
    return context.obj.names()


def _built_in(context: typer.Context) -> type[Recipe]:
    """Completing a word never runs the user's file."""
    typed = [context.params.get("method"), *(context.params.get("methods") or ()), *context.args]
    return context.obj.built_in(next((name for name in typed if name in _methods(context)), "grpo"))


def _presets(context: typer.Context) -> list[str]:
    return presets(_built_in(context))


def _variants(context: typer.Context) -> list[str]:
    return list(variants(Selection(_built_in(context))))


def _settings(context: typer.Context) -> list[str]:
    return [f"{name}=" for name, _ in fields(_built_in(context).settings_type)]


def _parts(context: typer.Context) -> list[str]:
    return [name for name in _methods(context) if context.obj.built_in(name).part]


Method = Annotated[
    str,
    typer.Argument(metavar="METHOD", help="See `list`. Or your own, as FILE.py:CLASS.", autocompletion=_methods),
]
MethodsOrRuns = Annotated[
    list[str],
    typer.Argument(metavar="METHOD...|RUN...", help="Methods to train, or finished runs.", autocompletion=_methods),
]
AnyMethod = Annotated[str | None, typer.Argument(metavar="[METHOD]", autocompletion=_methods)]
Preset = Annotated[str | None, typer.Option(help="tiny, demo (the default), gpu or paper.", autocompletion=_presets)]
Variant = Annotated[
    str | None, typer.Option(help="The method, a baseline or an ablation. See `list METHOD`.", autocompletion=_variants)
]
Model = Annotated[str | None, typer.Option(help="A Hub id or a folder.")]
Data = Annotated[list[str] | None, typer.Option(metavar="SRC", help="A file, folder or Hub id. Repeatable.")]
EvalData = Annotated[list[str] | None, typer.Option(metavar="SRC", help="Test rows. Default: a share of --data.")]
ValidationData = Annotated[
    list[str] | None,
    typer.Option(metavar="SRC", help="Validation rows, scored during training to pick the best checkpoint."),
]
Reward = Annotated[
    list[str] | None, typer.Option(metavar="CODE", help="FILE.py:FN, MODULE:FN, judge:RUN or checker. Repeatable.")
]
With = Annotated[
    list[str] | None,
    typer.Option(
        "--with", metavar="METHOD", help="Combine with spine, expo or trimpi. Repeatable.", autocompletion=_parts
    ),
]
Tools = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE.py[:FN]|mcp:SERVER", help="Functions, or an MCP server's command or URL. Repeatable."),
]
Env = Annotated[
    str | None, typer.Option(metavar="FILE.py:CLASS|openenv:URL", help="An environment for multi-turn episodes.")
]
Agent = Annotated[str | None, typer.Option(metavar="FILE.py:FN", help="Your own agent: run(row, base_url, api_key).")]
Demonstrations = Annotated[
    list[str] | None, typer.Option(metavar="SRC", help="Conversations, or rows with answers, for SFT before RL.")
]
Distill = Annotated[
    str | None, typer.Option(metavar="MODEL|RUN", help="A teacher that scores the model's own samples, token by token.")
]
Config = Annotated[Path | None, typer.Option(help="A YAML file of settings, such as a run's config.yaml.")]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting. Repeatable.", autocompletion=_settings),
]
Sweep = Annotated[
    list[str] | None,
    typer.Option(
        metavar="KEY=A,B,C",
        help="Values to try; each variant keeps its best on the validation rows. Repeatable.",
        autocompletion=_settings,
    ),
]
Steps = Annotated[int | None, typer.Option(min=0, help="Optimiser steps of the RL or DPO stage; 0 skips it.")]
Seed = Annotated[int | None, typer.Option(help="The random seed. Default: 0.")]
MovedModel = Annotated[str | None, typer.Option(help="The new location of the run's base model, if it has moved.")]
Run = Annotated[Path | None, typer.Option(help="A run folder: its model and its settings.")]
Checkpoint = Annotated[
    str | None, typer.Option(metavar="STEP|best|last", help="Which of the run's weights to use. Default: last.")
]
BaseUrl = Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible server that serves --model.")]
ApiKeyEnv = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The variable that holds the server's key. Default: OPENAI_API_KEY, for OpenAI or OPENAI_BASE_URL only.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
OutFile = Annotated[Path, typer.Option(help="The JSONL file to write.")]


_FLAGS = {
    "preset": Preset,
    "variant": Variant,
    "model": Model,
    "data": Data,
    "eval_data": EvalData,
    "validation_data": ValidationData,
    "reward": Reward,
    "parts": With,
    "tools": Tools,
    "env": Env,
    "agent": Agent,
    "demonstrations": Demonstrations,
    "distill": Distill,
    "seed": Seed,
    "steps": Steps,
    "config": Config,
    "assignments": Set,
}
TASK = ("preset", "reward", "parts", "tools", "env", "agent", "config", "assignments")
"""The flags of every command that takes a method."""
TRAINING = (*TASK, "model", "data", "eval_data", "validation_data", "demonstrations", "distill", "steps")


def settings_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the named flags to a command, which receives them as its one parameter `choice`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(**arguments: Any) -> None:
            command(choice=_choice({name: arguments.pop(name) for name in _FLAGS if name in names}), **arguments)

        declared = [p for p in inspect.signature(command).parameters.values() if p.name != "choice"]
        keyword = inspect.Parameter.KEYWORD_ONLY
        flags = [inspect.Parameter(n, keyword, default=None, annotation=_FLAGS[n]) for n in _FLAGS if n in names]
        run.__signature__ = inspect.Signature([*declared, *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def _choice(flags: dict[str, Any]) -> Choice:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if demonstrations := given.pop("demonstrations", None):
        given["warm_start"] = {"data": demonstrations}
    if "distill" in given:
        given["distill"] = {"model": given["distill"]}
    preset, variant, config = (given.pop(name, None) for name in ("preset", "variant", "config"))
    return Choice(preset, variant, config, given, given.pop("assignments", ()))


def words(given: Choice) -> list[object]:
    """The command-line options that reproduce a choice."""
    found: list[object] = []
    named: dict[str, Any] = {
        "preset": given.preset,
        "config": given.config,
        **given.flags,
        "set": list(given.assignments),
    }
    named["demonstrations"] = named.pop("warm_start", {}).get("data")
    named["distill"] = named.pop("distill", {}).get("model")
    for name, value in named.items():
        flag = "--with" if name == "parts" else f"--{name.replace('_', '-')}"
        for item in value if isinstance(value, list) else [value] * (value is not None):
            found += [flag, item]
    return found


def endpoint(base_url: str | None, api_key_env: str | None) -> Endpoint | None:
    if api_key_env is not None and base_url is None:
        raise UserError("--api-key-env is for a server. Name it with --base-url.")
    return None if base_url is None else Endpoint(base_url, api_key_env)
