"""Finding the final answer in a solution."""

import re
from typing import Literal

AnswerFormat = Literal["boxed", "marked", "any"]
"""`boxed`: the last box only. `marked`: else what follows the last `####`, `A:` or "answer is".
`any`: else the last number."""

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_MARKER = re.compile(r"(?:^####|^A:|(?i:\banswer(?:\*\*)?(?: is\b:?|:)))[ \t*]*(?=\S)", re.MULTILINE)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?")
_FORMULA_OR_END = re.compile(
    r"\\\\|\\(?:left|right)\.|\\\[.*?(?:\\\]|\Z)|\\\(.*?(?:\\\)|\Z)|\$\$.*?(?:\$\$|\Z)"
    r"|\\begin(\{[\w*]+\}).*?(?:\\end\1|\Z)|(?P<end>[.!?](?=\s)|\n)",
    re.DOTALL,
)


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed`, with nested braces matched. None if it is empty or never closed."""
    starts = [match.end() for match in _BOX.finditer(text)]
    if not starts:
        return None
    rest = text[starts[-1] :]
    if not rest.startswith("{"):
        bare = re.match(r"[^\s$]+", rest)
        return (bare[0].rstrip(".,") or None) if bare else None
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[1 : brace.start()].strip() or None
    return None


def after_thinking(text: str) -> str:
    """What follows the reasoning block, whether or not the chat template opened that block itself."""
    visible = text.rpartition("</think>")[2]
    return visible.partition("<think>")[0]


def final_answer(text: str, accept: AnswerFormat = "marked") -> str | None:
    text = text.rpartition("</think>")[2] or text
    if _BOX.search(text) or accept == "boxed":
        return last_box(text)
    if markers := list(_MARKER.finditer(text)):
        line = text[markers[-1].end() :].partition("\n")[0]
        return re.split(r"\.\s+(?=[A-Z])", line)[0].strip(" \t*").removesuffix(".").strip("*") or None
    numbers = _NUMBER.findall(text) if accept == "any" else []
    return numbers[-1] if numbers else None


def before_answer(text: str) -> str:
    """The reasoning, up to the sentence that first gives a final answer. `A:` gives one on the last line only."""
    last_line = text.rstrip().rfind("\n") + 1
    matches = (match for pattern in (_BOX, _MARKER) for match in pattern.finditer(text))
    starts = [match.start() for match in matches if not match[0].startswith("A:") or match.start() >= last_line]
    return whole_sentences(text[: min(starts)]) if starts else text.strip()


def whole_sentences(text: str) -> str:
    """The text without an unfinished last sentence, line or formula."""
    ends = [match.end() for match in _FORMULA_OR_END.finditer(text) if match["end"]]
    return text[: ends[-1]].strip() if ends else ""
