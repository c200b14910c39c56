"""An export's model card, from what the run stored. It holds no row of the data, and no folder's full path."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from ..resolving.yamltext import flatten
from ..settings.fields import fill
from ..text.chat import Chat
from ..text.tool_format import is_plain
from ..weights.locating import name_and_revision
from .bundle import CODE_FOLDER, SETTINGS_FILE, Bundle
from .collapse import is_collapsed
from .folder import RunFolder
from .weights import Checkpoint, best_score

_WORDING = re.compile(r"(choice_)?prompt|prompts\.\w+|(roles\.[^.]+\.)?system")
"""The settings that word what the trained model reads."""
_CONSTANT_SLOTS = {"labels": "labels", "fields": "json_fields", "count": "list_length", "things": "things"}
"""The slots that are the same in every prompt, with the settings that fill them."""
_PLAIN_TOOLS = (
    "It learned to call tools in the format that its chat template now has: pass them as `tools=`. "
    "vLLM reads the calls with `--enable-auto-tool-choice --tool-call-parser hermes`."
)
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Contents:
    """What was exported."""

    chat: Chat
    dtype: str
    policies: list[str]
    """The subfolders, if there are several."""
    base: str | None = None
    """An adapter's: the arguments that load it, as Python."""
    four_bits: bool = False
    bundle: Bundle | None = None


def model_card(run: RunFolder, found: Checkpoint, contents: Contents) -> str:
    config, record = run.stored_config(), run.record()
    start = (record["start"] or {}).get("model", "")
    base, revision = name_and_revision(start if start.startswith(f"{config['model']}@") else config["model"])
    public = bool(_HUB_ID.fullmatch(base))
    header = {
        "library_name": "peft" if contents.base else "transformers",
        "pipeline_tag": "image-text-to-text" if contents.chat.sees_images else "text-generation",
        "base_model": base if public else None,
        "datasets": [name for source in config["data"] if _HUB_ID.fullmatch(name := source.partition("@")[0])],
        "tags": ["grpo-recipes", record["method"]],
    }
    rewards = [spec for task in (config, *(config.get("tasks") or {}).values()) for spec in task.get("reward") or ()]
    facts = {
        "Base": _named(base) + (f" at {_code(revision)}" if revision else ""),
        "Method": f"{_code(record['method'])}, variant {_code(record['variant'])}, seed {_code(config['seed'])}",
        "Weights": f"{'A LoRA adapter' if contents.base else 'Full weights'} of step {found.step}, in {contents.dtype}"
        + (". Trained on the base rounded to 4 bits (NF4)" if config.get("quantize") else ""),
        "Policies": ", ".join(map(_code, contents.policies)),
        "Training data": f"{', '.join(map(_named, config['data'])) or 'Generated'}, {record['train_rows']:,} rows",
        "Test data": ", ".join(map(_named, config["eval_data"])) or "Held out from the training data",
        "Rewards": ", ".join(map(_named, dict.fromkeys(rewards))),
        "Tools": ", ".join(map(_named, config.get("tools") or ())),
        **{name.title(): _named(config[name]) for name in ("env", "agent") if config.get(name)},
    }
    sections = [
        f"---\n{yaml.safe_dump({name: value for name, value in header.items() if value}, sort_keys=False)}---",
        f"# {_named(base)}, trained with grpo-recipes",
        "\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        "## Scores",
        *["**Training had collapsed by this step.**"] * is_collapsed(run, found),
        *_scores(run, found),
        *_use_of_tasks(config, record, contents),
        *[_PLAIN_TOOLS] * is_plain(contents.chat.processor.chat_template),
    ]
    return "\n\n".join(sections) + "\n"


def _use_of_tasks(config: dict[str, Any], record: dict[str, Any], contents: Contents) -> list[str]:
    """A run of several tasks has the wording and the snippet of each."""
    sections = []
    for name, settings in (config.get("tasks") or {}).items():
        sections += [f"# The task {_code(name)}", *_use(config | settings, record, contents)]
    return sections or _use(config, record, contents)


def _use(config: dict[str, Any], record: dict[str, Any], contents: Contents) -> list[str]:
    example = record.get("example") or {}
    wording = example.get("prompts") or _wording(config)
    worded = "It was trained and scored under these words, with each `{slot}` filled in."
    if example:
        worded = "These are its prompts for a made-up row. A later turn's may also quote earlier replies."
    return [
        *(["## Wording", worded] * bool(wording)),
        *(f"{_code(name)}:\n\n{_block(text)}" for name, text in wording.items()),
        *_confinement(config, contents),
        "## Use",
        *(_bundle_use(record, contents.bundle) if contents.bundle else _plain_use(config, wording, contents)),
    ]


def _wording(config: dict[str, Any]) -> dict[str, str]:
    if config.get("reasoning") is False and "direct_prompt" in config:
        config = config | {"prompt": config["direct_prompt"]}
    values = {slot: config[name] for slot, name in _CONSTANT_SLOTS.items() if config.get(name)}
    slots = {slot: ", ".join(value) if isinstance(value, list) else value for slot, value in values.items()}
    return {name: fill(text, **slots) for name, text in flatten(config).items() if text and _WORDING.fullmatch(name)}


def _confinement(config: dict[str, Any], contents: Contents) -> list[str]:
    """What a confined run's replies were held to, for a server that can do the same."""
    if not config.get("constrain"):
        return []
    what, shown = "the format that its task reads.", []
    if config.get("reply_pattern"):
        what, shown = "this regular expression:", [_block(config["reply_pattern"])]
    elif config.get("checker") == "choice" and config.get("labels"):
        what, shown = "one of these labels:", [_block(json.dumps(config["labels"], ensure_ascii=False), "json")]
    elif schema := config.get("reply_schema") or config.get("answer_schema"):
        what = (
            "this JSON Schema:" if config.get("reply_schema") else "a `\\boxed{}` whose content fits this JSON Schema:"
        )
        shown = [_block(json.dumps(schema, ensure_ascii=False, indent=2), "json")]
    elif config.get("catalog"):
        what = f"{config['list_length']} different items of the catalog {_named(config['catalog'])}, one on each line."
    snippet = "does the same." if contents.bundle else "uses no grammar, so the scores without one apply to it."
    return [
        "## Confined replies",
        f"In training and scoring, each reply, after any thinking, was held to {what}",
        *shown,
        f"The snippet below {snippet}",
    ]


def _plain_use(config: dict[str, Any], wording: dict[str, str], contents: Contents) -> list[str]:
    return [
        "Run this in the model's folder. It takes one turn: `grpo-recipes predict` also runs a method's further ones.",
        _block(_snippet(config, wording.get("prompt", "{question}"), contents), "python"),
    ]


def _bundle_use(record: dict[str, Any], bundle: Bundle) -> list[str]:
    code = {
        name: "..."
        if spec is None
        else f"folder + {'/' + spec!r}"
        if spec.startswith(f"{CODE_FOLDER}/")
        else repr(spec)
        for name, spec in bundle.code.items()
    }
    method = code.pop("method", repr(record["method"]))
    row = (record.get("example") or {}).get("row")
    lines = [
        *["import sys\n"] * bundle.imports_modules,
        "import grpo_recipes\n",
        'folder = "."  # Where this file is.',
        *[f'sys.path.insert(0, folder + "/{CODE_FOLDER}")'] * bundle.imports_modules,
        f'settings = {{"model": folder, "config": folder + "/{SETTINGS_FILE}"}}',
        *(f"settings[{name!r}] = {value}" for name, value in code.items()),
        "\n\ndef ask(row):",
        "    # The model is loaded for each call, so give `data` many rows, or a file, where you have them.",
        f"    return grpo_recipes.predict({method}, data=[row], **settings)[0]",
        *[f"\n\nprint(ask({row!r}))"] * bool(row),
    ]
    notes = [
        f"Its answer takes several prompts, which grpo-recipes writes from `{SETTINGS_FILE}`. "
        "Run this in the model's folder. A row has the training rows' columns, and needs no answer.",
        *[f"It runs the code in `{CODE_FOLDER}/`, so read that first."] * any(bundle.code.values()),
        *["In place of `...`, give the Python object that it was trained with."] * (None in bundle.code.values()),
    ]
    return [" ".join(notes), _block("\n".join(lines), "python")]


def _scores(run: RunFolder, found: Checkpoint) -> list[str]:
    """The card's section of scores, using only evaluations of the exported step."""

    def is_of_step(evaluation: dict[str, Any] | None) -> bool:
        last = {"step": found.step if found.name == "last" else None}
        return bool(evaluation and (evaluation.get("checkpoint") or last)["step"] == found.step)

    tested = next(filter(is_of_step, map(run.evaluation, ["after", *run.finished_evaluations()])), None)
    before = run.evaluation("before")
    validated = next(filter(is_of_step, (run.evaluation("validation"), best_score(run))), None)
    if tested:
        rows, columns = "test", ({"Before": before} if before else {}) | {"After": tested}
        if (free := run.evaluation("unconfined")) and is_of_step(free):
            columns["After, without the grammar"] = free
    elif validated:
        rows, columns = "validation", {"After": validated}
    else:
        return ["This step was not scored."]
    after = columns["After"]
    names = sorted(after["metrics"], key=lambda name: name != after["headline"])
    table = [["Metric", *columns], ["---"] * (1 + len(columns))]
    table += [
        [_code(name).replace("|", "\\|"), *(_cell(column, name) for column in columns.values())] for name in names
    ]
    chosen = " They chose this step, so the scores flatter it." if found.name == "best" and rows == "validation" else ""
    return [
        f"On {after['n']:,} {rows} rows, with 95% intervals, measured before the export.{chosen}",
        "\n".join(f"| {' | '.join(line)} |" for line in table),
    ]


def _cell(evaluation: dict[str, Any], name: str) -> str:
    if not (metric := evaluation["metrics"].get(name)):
        return ""
    form = ",.2f" if name in evaluation.get("amounts", ()) else ".1%"
    interval = f" ({metric['low']:{form}} to {metric['high']:{form}})" if metric["low"] < metric["high"] else ""
    return f"{metric['value']:{form}}{interval}"


def _snippet(config: dict[str, Any], wording: str, contents: Contents) -> str:
    chat = contents.chat
    loader, reader = ("ImageTextToText", "Processor") if chat.sees_images else ("CausalLM", "Tokenizer")
    within = f" + {'/' + contents.policies[0]!r}" if contents.policies else ""
    imports = (
        f"from transformers import AutoModelFor{loader}, Auto{reader}" + ", BitsAndBytesConfig" * contents.four_bits
    )
    loading = [f"model = AutoModelFor{loader}.from_pretrained(folder{within})"]
    if contents.base:
        imports = f"from peft import PeftModel\n{imports}"
        rounding = ', quantization_config=BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")'
        loading = [
            f"base = AutoModelFor{loader}.from_pretrained({contents.base}{rounding * contents.four_bits})",
            f"model = PeftModel.from_pretrained(base, folder{within})",
        ]
    slots = dict.fromkeys(re.findall(r"\{([A-Za-z_]\w*)\}", wording))
    content = '[{"type": "text", "text": text}]' if chat.sees_images else "text"
    options = f", **{chat.template_kwargs!r}" if chat.template_kwargs else ""
    limit = (config.get("eval") or {}).get("max_new_tokens") or config["max_new_tokens"]
    return "\n".join(
        [
            f"import re\n\n{imports}\n",
            'folder = "."  # Where this file is.',
            f"tokenizer = Auto{reader}.from_pretrained(folder{within})",
            *loading,
            f"wording = {wording!r}\n\n",
            "def ask(slots):",
            '    text = re.sub(r"\\{(\\w+)\\}", lambda slot: slots.get(slot[1], slot[0]), wording)',
            f'    messages = [{{"role": "user", "content": {content}}}]',
            "    inputs = tokenizer.apply_chat_template(",
            '        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"'
            + options,
            "    ).to(model.device)",
            f'    greedy = {{"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": {sorted(chat.stop_ids)}}}',
            f"    output = model.generate(**inputs, **greedy, max_new_tokens={limit!r})",
            '    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)\n\n',
            f"print(ask({dict.fromkeys(slots, '...')!r}))",
        ]
    )


def _named(source: str) -> str:
    """A source's name for publication: a path is cut to its last part, and a URL is hidden."""
    if source.startswith("mcp:"):  # Its command may hold paths and tokens.
        return _code("an MCP server")
    return _code(re.sub(r"^((?:\w+:)?)/.*/", r"\1", "a server" if "://" in source else source))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(value: object) -> str:
    text = " ".join(str(value).split())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _block(text: str, language: str = "text") -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
