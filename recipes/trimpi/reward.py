"""The reply format, and the reward: w · format + (1 − w) · accuracy."""

import json
import re

from ...common.grading.answers import after_thinking, last_box
from ...common.samples import Sample

WITHOUT, WITH = "without policy", "with policy"
BOX = "\\boxed{"


def reply(answer: str, trace: str | None = None) -> str:
    """A reply in the rewarded format."""
    return ("" if trace is None else f"<think> {trace} </think> ") + f"{BOX}{answer}}}"


def _content(rest: str) -> str | None:
    """What a box holds, given the text after its opening brace. Braces inside JSON strings do not count."""
    if rest.lstrip().startswith("{"):
        try:
            end = json.JSONDecoder().raw_decode(rest := rest.lstrip())[1]
        except (ValueError, RecursionError):
            end = 0
        if end and rest[end:].lstrip().startswith("}"):
            return rest[:end]
    return last_box(BOX + rest)


def boxed_answer(text: str) -> str | None:
    """The answer after the reasoning. None if there are several boxes that disagree."""
    answers = {_content(rest) for rest in after_thinking(text).split(BOX)[1:]}
    return answers.pop() if len(answers) == 1 else None


def before_answer(text: str) -> str:
    """A reply up to its box, with its reasoning block whole."""
    thought, closed, rest = text.rpartition("</think>")
    return (thought + closed + rest.partition(BOX)[0]).strip()


def well_formed(text: str, reasoning: bool = True, opened: bool = False) -> bool:
    """One reasoning block, then one box. `opened`: the chat template wrote `<think>` itself."""
    text = "<think>" * opened + text.strip()
    block = text.startswith("<think>") and text.count("<think>") == text.count("</think>") == 1
    return (block or not reasoning) and after_thinking(text).count(BOX) == 1 and boxed_answer(text) is not None


def normalised(answer: str) -> str:
    """Without letter case, spacing, a closing full stop or LaTeX's text wrappers."""
    bare = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer).replace("\\ ", " ")
    return " ".join(bare.casefold().split()).removesuffix(".")


def reward(formatted: bool, accuracy: float, format_weight: float) -> float:
    return format_weight * formatted + (1 - format_weight) * accuracy


def half_of(sample: Sample) -> str:
    """Whether the sample was drawn with the policy in the prompt, as its label."""
    return WITH if sample.sampled_under else WITHOUT
