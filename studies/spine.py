"""SPINE on word problems of two steps, without their answers."""

from . import checks, word_problems
from .study import PRETRAINED, Arm, Study

STUDY = Study(
    method="spine",
    title="SPINE on word problems",
    about="The model learns from its own votes on word problems that take two operations. Training reads no answer, "
    "but the validation rows' answers choose the rate. Unlike in ExPO's study, a reply that is cut off counts as "
    f"wrong. The baseline is the one of that study, fitted to the training rows' answers. {word_problems.ABOUT}",
    facts={"shared_words": word_problems.SHARED_WORDS},
    rows=word_problems.two_steps,
    settings=PRETRAINED
    | word_problems.SETTINGS
    | checks.SAMPLING
    | {"model": "ibm-granite/granite-4.0-350m", "eval_votes": 0, "steps": 20, "problems": 6, "group_size": 4},
    arms={
        "spine": Arm("trains the most uncertain tokens"),
        "random-tokens": Arm("trains as many random tokens"),
        "grpo": Arm("trains every token"),
    },
    first_rate=1e-4,
    baselines={"TF-IDF that reads the answers": word_problems.tf_idf},
    breakdown=word_problems.cut_off,
    breakdown_title="Test replies",
)
