"""The calculator of `examples/calculator.py`: does a tool help a small model on new word problems?"""

import runpy
from pathlib import Path
from statistics import fmean

from . import word_problems
from .study import PRETRAINED, Arm, Json, Rows, Study

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "calculator.py"))
TEST_SETS = {"mawps": "MAWPS", "asdiv": "ASDiv"}


def rows(folder: Path | None) -> Rows:
    """Each family of near copies is in one split, and gives at most one test row. No row of ASDiv is trained on."""
    pool = word_problems.families(
        [row for source in word_problems.UPSTREAM for row in word_problems.read(source, folder)]
    )

    def from_source(source: str) -> list[list[Json]]:
        """Remove the families that have rows of this source from the pool, and keep only those rows."""
        found = [[row for row in family if row["source"] == source] for family in pool]
        pool[:] = [family for family, taken in zip(pool, found, strict=True) if not taken]
        return [taken for taken in found if taken]

    second, mawps, svamp = map(from_source, ("asdiv", "mawps", "svamp"))
    test = word_problems.take(mawps, word_problems.TEST, 1) + [family[0] for family in second]
    validation = word_problems.take(mawps, word_problems.VALIDATION, 1)
    train = [row for family in mawps for row in family] + [row for family in svamp for row in family]
    return Rows(train, validation, test)


def prepare(rows: Rows, folder: Path) -> dict[str, Json]:
    return EXAMPLE["variants"]({row["question"]: row["equation"] for row in rows.train if "equation" in row})


def by_source(rows: Rows, scores: list[float], metrics: Json) -> dict[str, float]:
    pairs = list(zip(rows.test, scores, strict=True))
    return {name: fmean(x for row, x in pairs if row["source"] == source) for source, name in TEST_SETS.items()}


STUDY = Study(
    method="grpo",
    title="A calculator on word problems",
    about="The model is warmed up on up to {demonstrations} equations of SVAMP (Patel et al. 2021), and trained on the "
    "answers of SVAMP and MAWPS (Koncel-Kedziorski et al. 2016). The {test} test problems are from MAWPS and from "
    "ASDiv (Miao et al. 2020), and none shares {shared_words:.0%} of its words with a training problem. Both arms "
    "get the same steps, so the one that writes tool calls uses more tokens.",
    facts={"demonstrations": EXAMPLE["DEMONSTRATIONS"], "shared_words": word_problems.SHARED_WORDS},
    rows=rows,
    prepare=prepare,
    settings=PRETRAINED | EXAMPLE["SETTINGS"] | {"dtype": "float32", "steps": 24, "group_size": 8},
    arms={"calculator": Arm("calls the tool"), "no-tool": Arm("does the arithmetic itself")},
    first_rate=1e-4,
    baselines={"TF-IDF that picks a formula": word_problems.tf_idf},
    breakdown=by_source,
    breakdown_title="Score by source",
)
