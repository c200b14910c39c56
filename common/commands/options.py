"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..evaluation.subject import Endpoint
from ..recipe import Recipe
from ..resolving.parts import Selection
from ..resolving.precedence import Choice, fields, presets, variants
from ..system.errors import UserError


def _methods(context: typer.Context) -> list[str]:
    """The command line keeps its `Catalog` in the context."""
    return context.obj.names()


def _built_in(context: typer.Context) -> type[Recipe]:
    """Completing a word never runs the user's file."""
    typed = [context.params.get("method"), *context.args]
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
    typer.Option(metavar="SRC", help="RunRows scored during training, which choose the best checkpoint."),
]
Reward = Annotated[
    list[str] | None, typer.Option(metavar="CODE", help="FILE.py:FN, MODULE:FN, judge:RUN or checker. Repeatable.")
]
With = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="METHOD", help="Add that method's part. Repeatable.", autocompletion=_parts),
]
Tools = Annotated[
    list[str] | None, typer.Option(metavar="FILE.py[:FN]", help="Functions that the model may call. Repeatable.")
]
Env = Annotated[str | None, typer.Option(metavar="FILE.py:CLASS|openenv:URL", help="An environment to play in.")]
Agent = Annotated[str | None, typer.Option(metavar="FILE.py:FN", help="Your own agent: run(row, base_url, api_key).")]
Demonstrations = Annotated[
    list[str] | None, typer.Option(metavar="SRC", help="Conversations, or rows with answers, to learn before RL.")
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
        help="Each variant picks its value on validation rows. Repeatable.",
        autocompletion=_settings,
    ),
]
Steps = Annotated[int | None, typer.Option(min=0, help="Optimiser steps of the RL or DPO stage; 0 skips it.")]
Run = Annotated[Path | None, typer.Option(help="A run folder: its model and its settings.")]
Checkpoint = Annotated[str | None, typer.Option(metavar="STEP|best", help="Default: the run's last step.")]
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


def choice(
    preset: str | None,
    variant: str | None,
    config: Path | None,
    assignments: list[str] | None,
    rows: list[str] | None = None,
    **flags: Any,
) -> Choice:
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    if shown := given.pop("demonstrations", None):
        given["warm_start"] = {"data": shown}
    return Choice(preset, variant, config, given, assignments or [], rows or [])


def words(given: Choice) -> list[object]:
    """The options that give these settings again."""
    found: list[object] = []
    named: dict[str, Any] = {
        "preset": given.preset,
        "config": given.config,
        **given.flags,
        "set": list(given.assignments),
    }
    named["demonstrations"] = named.pop("warm_start", {}).get("data")
    for name, value in named.items():
        flag = "--with" if name == "parts" else f"--{name.replace('_', '-')}"
        for own in value if isinstance(value, list) else [value] * (value is not None):
            found += [flag, own]
    return found


def endpoint(base_url: str | None, api_key_env: str | None) -> Endpoint | None:
    if api_key_env is not None and base_url is None:
        raise UserError("--api-key-env is for a server. Name it with --base-url.")
    return None if base_url is None else Endpoint(base_url, api_key_env)
