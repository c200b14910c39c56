"""Which method should route support messages? From the public Banking77 files to an exported router.

Four methods get the same model, rows, steps and choice of learning rates. docs/banking77.md has the outcome. Run it
again to go on after an interruption. The data is PolyAI's (Casanueva et al. 2020, "Efficient Intent Detection with
Dual Sentence Encoders"), under CC BY 4.0.
"""

import argparse
from pathlib import Path
from statistics import fmean

import grpo_recipes
import pandas

UPSTREAM = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
INTENTS = [
    *("card_arrival", "exchange_rate", "age_limit", "pin_blocked", "cancel_transfer"),
    *("request_refund", "terminate_account", "card_swallowed", "edit_personal_details", "country_support"),
]
METHODS = {"grpo": "expo", "expo": "expo", "answer-only": "expo", "spine": "spine"}
"""Each variant, and the recipe that has it."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", default=UPSTREAM, help="holds train.csv and test.csv; else they are fetched")
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 5e-4])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--dtype", default="auto", help="bfloat16 is faster on a CPU that has it")
parser.add_argument("--out", type=Path, default=Path("runs/banking77"))
asked = parser.parse_args()

tables = (pandas.read_csv(f"{asked.folder}/{split}.csv") for split in ("train", "test"))
train, test = (
    table[table.category.isin(INTENTS)].rename(columns={"text": "question", "category": "answer"}) for table in tables
)
train = train[~train.question.isin(test.question)].drop_duplicates("question")
validation = train.sample(frac=1, random_state=0).groupby("answer").head(10)
train = train.drop(validation.index)


def fit(variant: str, rate: float, seed: int) -> grpo_recipes.Run:
    label_free = variant == "spine"
    return grpo_recipes.train(
        METHODS[variant],
        variant=variant,
        model=asked.model,
        data=train[["question"]] if label_free else train,
        eval_data=validation,  # Only the chosen runs meet the test rows.
        checker="choice",
        labels=INTENTS,
        seed=seed,
        learning_rate=rate,
        steps=asked.steps,
        problems=8,
        group_size=4,
        temperature=0.7,
        max_new_tokens=16,
        dtype=asked.dtype,
        trl={"lr_scheduler_type": "linear", "warmup_steps": 0.1},
        out=asked.out / variant / f"{rate}-{seed}",
        resume=True,
        **({"votes": 8, "eval_votes": 0} if label_free else {}),
    )


def percent(evaluation: dict) -> float:
    return round(100 * evaluation["metrics"]["pass@1"]["value"], 1)


def validated(run: grpo_recipes.Run) -> float:
    return percent(run.evaluation())


def tested(path: Path) -> float:
    return percent(grpo_recipes.load(path).evaluate(test, limit=len(test)))


runs, lines = {}, {}
for variant in METHODS:
    tried = {rate: fit(variant, rate, 0) for rate in asked.rates}
    rate = max(tried, key=lambda rate: validated(tried[rate]))
    runs[variant] = [tried[rate], *(fit(variant, rate, seed) for seed in range(1, asked.seeds))]
    scores = [tested(run.path) for run in runs[variant]]
    lines[variant] = {
        "validation before": percent(tried[rate].evaluation("before")),
        **{f"at {rate}": validated(run) for rate, run in tried.items()},
        "test": round(fmean(scores), 1),
        "each seed": " / ".join(map(str, scores)),
    }
    print(variant, lines[variant], flush=True)
untrained = grpo_recipes.evaluate(
    "expo", model=asked.model, data=test, limit=len(test), checker="choice", labels=INTENTS, max_new_tokens=16
)
print(f"Untrained, on the test rows: {percent(untrained)}")
print(pandas.DataFrame(lines).T.to_string())

router = max((run for own in runs.values() for run in own), key=validated)
for row in router.predict([{"question": "The cash machine kept my card!"}, {"question": "Can my son, 15, join?"}]):
    print(row["question"], "→", row["answer"])
if not (exported := asked.out / "router").exists():
    router.export(exported)
print(f"The best run on the validation rows is {router.path}. Its model is in {exported}.")
