"""Writes docs/results.md and its picture from the result files. No figure or verdict on it is typed by hand."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from grpo_recipes.common.runs.compare.summary import NO_DIFFERENCE
from grpo_recipes.common.runs.compare.tables import paired
from grpo_recipes.common.system.files import read_json, write_text

from . import atgrpo, brrm, calculator, convrec, expo, picture, spine, trimpi
from .study import RESULTS, Json, Study

STUDIES = {
    module.__name__.rpartition(".")[2]: module.STUDY
    for module in (convrec, atgrpo, trimpi, brrm, expo, spine, calculator)
}
PAGE = Path(__file__).parents[1] / "docs" / "results.md"
PICTURE = "labels.svg"
INTRODUCTION = """\
# Results

Each study asks whether a paper's idea helps, on a model small enough for a CPU. None tests a paper at its own scale.
We changed the tasks on MovieLens, Sokoban, digits and Banking77 after seeing test scores on earlier versions, so those
results may be optimistic.

An *arm* is one way of training. Each table lists the method first, and then its *control*, the closest training
without the paper's idea. Every arm gets the learning rate that did best on validation rows, with a rate on each side
that did no better. Scores are in percent, on test rows.

- **Start** is the arm's score just before RL, or before any training if it has no RL. Lines with no start use no
  language model.
- **Score** is the mean over three seeds, at the last step.
- **Lead** is the method's score less this line's, with a [95% interval](comparing.md#intervals) over seeds and test
  rows. The method "beats" a line only if the whole interval is above zero. Intervals are not clipped, so they can pass
  100 where seeds differ widely.
- **Steps** and **tokens** are those of one run's RL. A token counts once when sampled, and again when trained on."""
ENDING = """\
## Tiny tasks

Each recipe's `tiny` preset is built so that its mechanism shows, so it is a demonstration and no evidence.
`grpo-recipes compare METHOD --preset tiny` runs one against its baselines.

## Reproducing

In a checkout, after `make install`, `python -m studies NAME` runs a study through [`compare`](comparing.md), writes
`studies/results/NAME.json` and rewrites this page. Repeating the command resumes it. With no name, it only rewrites the
page. Banking77 and the word problems are downloaded unless `--data FOLDER` holds them, and the rows that we used are
listed in `studies/`. We read local copies, and have not run the downloads. Seeds count from 0, and the result files of
the training runs name their CPU and library versions."""
_OUTCOMES = {"better": "beats", NO_DIFFERENCE: "is not clearly different from", "worse": "loses to"}


def _percent(share: float) -> str:
    return f"{100 * share:.1f}"


def _listed(items: Sequence[str], last: str = " and ") -> str:
    return last.join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *lines = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *lines])


def _wrapped(paragraph: str) -> str:
    """No line ends inside code or a link."""
    joined = re.sub(r"`.*?`|\[.*?\]\(", lambda found: found[0].replace(" ", "\0"), paragraph)
    return textwrap.fill(joined, 120, break_on_hyphens=False).replace("\0", " ")


def _section(title: str, *blocks: str) -> str:
    return "\n\n".join([f"## {title}", *(block if block.startswith("|") else _wrapped(block) for block in blocks)])


def verdict(result: Json) -> str:
    """What the intervals allow one to say, and no more."""
    (method, first), *others = ((f"`{name}`", arm) for name, arm in result["arms"].items())
    rivals = [*others, *result["baselines"].items(), ("its own start", {"lead": first["gain"]})]
    if all(rival["lead"]["verdict"] == NO_DIFFERENCE for _, rival in rivals):
        least, most = (_percent(pick(first["seeds"])) for pick in (min, max))
        return f"No comparison with {method} is conclusive. Its seeds range from {least} to {most}."
    clauses = [
        f"{verb} {_listed(names)}"
        for outcome, verb in _OUTCOMES.items()
        if (names := [name for name, rival in rivals if rival["lead"]["verdict"] == outcome])
    ]
    return f"{method} {'. It '.join(clauses)}."


def _gain(result: Json) -> str:
    first = next(iter(result["arms"].values()))
    return f" The method's gain over its start is {paired(False, first['gain'])}."


def _collapses(result: Json) -> str:
    """A mean says little about an arm whose training broke down with some seeds."""
    return "".join(
        f" `{name}` [collapsed](runs.md#a-collapsed-run) with {len(seeds)} of its {len(arm['seeds'])} seeds, "
        "which count in its score."
        for name, arm in result["arms"].items()
        if (seeds := arm.get("collapsed"))
    )


def _course(result: Json) -> str:
    """Whether the method was still learning when it stopped."""
    first = next(iter(result["arms"].values()))
    scores = {int(step): score for step, score in first["validation_by_step"].items()}
    middle, last = min(scores, key=lambda step: abs(2 * step - first["steps"])), max(scores)
    text = f"{_percent(scores[middle])} at step {middle} and {_percent(scores[last])} at step {last}"
    return f" With its first seed, its validation score was {text}." if middle < last else ""


def _equal_steps(result: Json) -> str:
    """Matching tokens gives the arms different steps, which may be all that tells them apart."""
    key, steps = "validation_at_equal_steps", {arm["steps"] for arm in result["arms"].values()}
    scores = [f"{_percent(arm[key])} for `{name}`" for name, arm in result["arms"].items() if key in arm]
    text = f" With equal steps in place of equal tokens, one seed's validation scores were {_listed(scores)}."
    return text if scores and len(steps) > 1 else ""


def _contrasts(study: Study, result: Json) -> list[str]:
    leads = [(name, *pair, result["contrasts"][name]) for name, pair in study.contrasts.items()]
    rows = [[name, f"`{first}`", f"`{second}`", paired(False, lead)] for name, first, second, lead in leads]
    clear = [f"`{a}` {_OUTCOMES[lead['verdict']]} `{b}`" for _, a, b, lead in leads if lead["verdict"] != NO_DIFFERENCE]
    outcome = f"Of these, only one thing is clear: {clear[0]}." if len(clear) == 1 else f"{_listed(clear)}."
    return [_table(["Effect of", "With", "Without", "Lead"], rows), *[outcome] * bool(clear)] if leads else []


def section(study: Study, result: Json) -> str:
    def scores(entry: Json) -> list[str]:
        return [_percent(entry["score"]), paired(False, entry["lead"]) if entry["lead"] else ""]

    def arm_row(name: str, arm: Json) -> list[str]:
        described, seeds = f"`{name}`: {study.arms[name].about}", " / ".join(map(_percent, arm["seeds"]))
        return [described, _percent(arm["start"]), *scores(arm), seeds, str(arm["steps"] or ""), f"{arm['tokens']:,}"]

    arms = [arm_row(name, arm) for name, arm in result["arms"].items()]
    baselines = [[name, "", *scores(entry), "", "", ""] for name, entry in result["baselines"].items()]
    about = study.about.format(**result["definition"]["facts"], **result["rows"])
    model = result["definition"]["settings"].get("model", "").rpartition("/")[2]
    about += (
        f" The model is {model}, with LoRA."
        if model
        else f" The model is ours, with {result['parameters']:,} parameters."
    )
    blocks = [about, _table(["Arm", "Start", "Score", "Lead", "Each seed", "Steps", "Tokens"], arms + baselines)]
    entries = {f"`{name}`": arm for name, arm in result["arms"].items()} | result["baselines"]
    if parts := {name: entry["breakdown"] for name, entry in entries.items() if entry["breakdown"]}:
        cells = ([name, *map(_percent, columns.values())] for name, columns in parts.items())
        blocks.append(_table([study.breakdown_title, *next(iter(parts.values()))], cells))
    blocks.append(verdict(result) + _gain(result) + _course(result) + _equal_steps(result) + _collapses(result))
    return _section(study.title, *blocks, *_contrasts(study, result))


def labels(result: Json) -> str:
    ends = [(name, _percent(points[0]["score"]), points[-1]) for name, points in result["curves"].items()]
    rows = [
        [name, start, _percent(end["score"]), str(end["step"]), f"{end['seconds']:.0f}"] for name, start, end in ends
    ]
    about = (
        f"`python -m studies.labels` teaches {result['model'].rpartition('/')[2]} {result['labels']} intents of "
        "Banking77 from rewards alone, with `train grpo` on its defaults. Stock TRL then gets the same LoRA settings, "
        f"at least as long to train, and the best of {len(result['stock_tuning']['validation_by_rate'])} learning "
        "rates in short trials. Our defaults were tuned on this dataset's validation rows, and they [confine "
        "replies](confined-replies.md) to the labels in training, which stock TRL does not. So the gap is not speed "
        "alone, and does not show where stock TRL would end with more time. Both are scored with confined replies on "
        f"{result['rows']['test']} test messages, with one seed."
    )
    baseline = ["TF-IDF, fitted to the labels", "", _percent(result["tf_idf"]), "", ""]
    table = _table(["Trainer", "Start", "Score", "Steps", "Seconds"], [*rows, baseline])
    return _section("Labels, beside stock TRL", about, table, f"![Each trainer's score against time]({PICTURE})")


def checks(result: Json) -> str:
    models = {name.rpartition("/")[2]: found for name, found in result["models"].items()}
    about = (
        f"ExPO needs a model that can explain at least {result['least_explained']:.0%} of the answers it is given. "
        "An explanation passes if it has an equation that ends in the answer, which does not show that it is right. "
        f"SPINE needs a vote that beats greedy decoding. `python -m studies checks` tries both on {result['rows']} "
        "word problems that take two operations, from the validation rows. Figures are in percent, and on so few "
        "problems a margin of a few points means little."
    )
    header = [
        "Model",
        "Explanations that pass",
        "Greedy score",
        f"Score of a vote of {result['votes']}",
        "Greedy replies cut off",
    ]
    rows = (
        [name, *(_percent(found[key]) for key in ("explained", "greedy", "vote", "cut_off"))]
        for name, found in models.items()
    )
    passing = {
        "ExPO": [name for name, found in models.items() if found["explained"] >= result["least_explained"]],
        "SPINE": [name for name, found in models.items() if found["vote"] > found["greedy"]],
    }
    outcome = " ".join(
        f"{_listed(names) or 'No model'} pass{'' if names[1:] else 'es'} {name}'s check."
        for name, names in passing.items()
    )
    return _section("First checks for ExPO and SPINE", about, _table(header, rows), outcome)


def demos(result: Json) -> str:
    about = (
        "`python -m studies demos` runs each recipe's `demo` preset, as `grpo-recipes train METHOD` does. The tasks "
        "are small and built in, and no control is run, so the scores show only that training works. Minutes are "
        f"for the whole run, with `OMP_NUM_THREADS={result['runs'][0]['hardware']['threads']}`."
    )
    rows = (
        [
            *(f"`{run[key]}`" for key in ("method", "metric")),
            *(str(run[key]) for key in ("eval_rows", "seed")),
            *(_percent(run[key]) for key in ("start", "score")),
            f"{run['seconds'] / 60:.1f}",
        ]
        for run in result["runs"]
    )
    header = ["Method", "Metric", "Test rows", "Seed", "Start", "Score", "Minutes"]
    return _section("Demos", about, _table(header, rows))


def text(results: dict[str, Json]) -> str:
    sections, pending = [INTRODUCTION], []
    for name, study in STUDIES.items():
        if results.get(name, {}).get("definition") == study.definition():
            sections.append(section(study, results[name]))
        else:
            pending.append(f"- {study.title}: `python -m studies {name}`")
    others = {"checks": checks, "labels": labels, "demos": demos}
    sections += [part(results[name]) for name, part in others.items() if name in results]
    pending += ["- Labels, beside stock TRL: `python -m studies.labels`"] * ("labels" not in results)
    pending += ["- Each recipe's demo: `python -m studies demos`"] * ("demos" not in results)
    sections += ["## Defined, but not yet run\n\n" + "\n".join(pending)] if pending else []
    return "\n\n".join([*sections, ENDING]) + "\n"


def stored() -> dict[str, Json]:
    return {file.stem: read_json(file) for file in RESULTS.glob("*.json")}


def write() -> None:
    write_text(PAGE, text(results := stored()))
    if "labels" in results:
        write_text(PAGE.with_name(PICTURE), picture.draw(results["labels"]))
