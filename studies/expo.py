"""ExPO on word problems of two steps."""

from . import checks, word_problems
from .study import PRETRAINED, Arm, Study

STUDY = Study(
    method="expo",
    title="ExPO on word problems",
    about="The model learns from the answers of word problems that take two operations. Explanations have the paper's "
    "weight in the loss. A higher one did worse on validation rows. All arms get the same steps, and explanations "
    f"cost further tokens. {word_problems.ABOUT}",
    facts={"shared_words": word_problems.SHARED_WORDS},
    rows=word_problems.two_steps,
    settings=PRETRAINED
    | word_problems.SETTINGS
    | {
        "model": "ibm-granite/granite-4.0-350m",
        "hint_prompt": checks.HINT,
        "answer_template": "\nThe answer is {answer}.",
        "filter_explanations": True,
        "truncated_explanations": "drop",
        "explanation_weight": 0.04,
        "temperature": checks.SAMPLING["temperature"],
        "steps": 20,
        "problems": 8,
        "group_size": 4,
    },
    arms={
        "expo": Arm("also trains on its own explanation of each answer"),
        "answer-only": Arm("also trains on the answer alone"),
        "grpo": Arm("rewards only"),
    },
    first_rate=1e-4,
    baselines={"TF-IDF that picks a formula": word_problems.tf_idf},
    breakdown=word_problems.cut_off,
    breakdown_title="Test replies",
)
