"""Finding the final answer in a solution."""

import re
from typing import Literal

AnswerFormat = Literal["boxed", "marked", "plain", "any"]
"""`boxed`: the last box only. `marked`: else `<answer>`, or what follows the last `####`, `A:` or "answer is".
`plain`: else the one answer that the reply states, as `prose` reads it. `any`: else the last number."""

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BARE_BOX, _BRACE = re.compile(r"[^\s$]+"), re.compile(r"\\.|[{}]")
_BESIDE = re.compile(
    r"(?:[\s$,;&~]|\\[ ,;()\[\]]|\\q?quad|\\(?:text|mbox)\{[ ,]*(?:and|or)? *\}|and|or|[a-zA-Z](?:_\{?\w\}?)? ?&?=)*+"
)
_ASIDE = r"(?<!this )(?<!that )(?<!your )(?<!hope my )(?<!hope the )(?<!if my )(?<!if the )"
"""`I hope this answer is helpful` gives none."""
_ANSWER_IS = rf"(?i:\banswer(?:\*\*)?:|{_ASIDE}\banswer(?:\*\*)? is\b:?)"
_MARKER = re.compile(rf"(?:^####|^A:|{_ANSWER_IS})[ \t*]*+(?=[^\s:])", re.MULTILINE)
_WORDS_MARKER = re.compile(rf"{_ANSWER_IS}\**+\s*+(?=\S)")
_FENCED = re.compile(r"(?s)```(?:[\w+-]*+[ \t]*+\r?\n)?((?:(?!```).)*+)```")
_MARKER_ABOVE = re.compile(
    r"(?i)(?:(?P<final>\bfinal answer|^[#* ]*answer)(?:\*\*)?(?: is)?:?|\banswer(?: is:?|:))[ \t*]*+\r?\n\s*+"
    r"(?P<given>\\\[(?s:.{0,1000}?)\\\]|\$\$(?s:.{0,1000}?)\$\$|.+)",
    re.MULTILINE,
)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+|[eE][+-]?\d+)?")
_OTHER_STARTS = re.compile(r"(?i)<answer>|\bfinal answer[:* ]*\n")
_FORMULA_OR_END = re.compile(
    r"\\\\|\\(?:left|right)\.|\\\[.*?(?:\\\]|\Z)|\\\(.*?(?:\\\)|\Z)|\$\$.*?(?:\$\$|\Z)"
    r"|\\begin(\{[\w*]+\}).*?(?:\\end\1|\Z)|(?P<end>[.!?](?=\s)|\n)",
    re.DOTALL,
)


def _box_at(text: str, start: int) -> tuple[str | None, int]:
    """The content of the box whose command ends at `start`, and where it ends."""
    if not text.startswith("{", start):
        bare = _BARE_BOX.match(text, start)
        return (bare[0].rstrip(".,") or None, bare.end()) if bare else (None, start)
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip() or None, brace.end()
    return None, len(text)


def last_box(text: str) -> str | None:
    """The content of the last `\\boxed`, with nested braces matched. None if it is empty or never closed."""
    starts = [match.end() for match in _BOX.finditer(text)]
    return _box_at(text, starts[-1])[0] if starts else None


def closing_boxes(solution: str) -> str | None:
    """The gold answer of a worked solution: its last box, joined with any boxes directly before it."""
    found: list[str] = []
    following = None
    for match in reversed(list(_BOX.finditer(solution))):
        content, end = _box_at(solution, match.end())
        if content is None or (following is not None and not _BESIDE.fullmatch(solution, end, following)):
            break
        found, following = [content, *found], match.start()
    return ", ".join(found if len(set(found)) > 1 else found[:1]) or None


def tagged(text: str) -> str | None:
    """What the last `<answer>` element holds."""
    inside, closed, _ = text.rpartition("</answer>")
    _, opened, inside = inside.rpartition("<answer>")
    return (inside.strip() or None) if opened and closed else None


def after_thinking(text: str) -> str:
    """What follows the reasoning block, whether or not the chat template opened that block itself."""
    visible = text.rpartition("</think>")[2]
    return visible.partition("<think>")[0]


def marked_words(visible: str) -> str | None:
    """The text in the last box, in answer tags, or after the last "Answer:"."""
    if boxed := last_box(visible):
        return re.sub(r"^\\text\w*\{(.*)\}$", r"\1", boxed).replace("\\%", "%").replace("\\_", "_")
    start = max((match.end() for match in _WORDS_MARKER.finditer(visible)), default=-1)
    if start > visible.rfind("<answer>") and start > 0:
        return visible[start:].partition("</answer>")[0].strip() or None
    return tagged(visible)


def set_apart(reply: str) -> str | None:
    """A reply's answer text: the marked answer or single code block if any, and never its `<think>` block."""
    visible = after_thinking(reply).strip()
    text = marked_words(visible) or visible
    blocks = _FENCED.findall(text)
    return (blocks[0] if len(blocks) == 1 else text).strip() or None


def final_answer(text: str, accept: AnswerFormat = "marked") -> str | None:
    text = text.rpartition("</think>")[2] or text
    if _BOX.search(text) or accept == "boxed":
        return last_box(text)
    if (inside := tagged(text)) is not None:
        return final_answer(inside) or inside
    marked = [(match.end(), text[match.end() :].partition("\n")[0]) for match in list(_MARKER.finditer(text))[-1:]]
    # "To find the answer:" above a first step is no marker, so a plain one counts only at the end.
    end = len(text.rstrip())
    below = (match for match in _MARKER_ABOVE.finditer(text) if match["final"] or match.end() >= end)
    marked += [(match.start("given"), match["given"]) for match in below]
    if marked:
        return re.split(r"\.\s+(?=[A-Z])", max(marked)[1])[0].strip(" \t\r*").removesuffix(".").strip("*") or None
    numbers = _NUMBER.findall(text) if accept == "any" else []
    return numbers[-1] if numbers else None


def before_answer(text: str) -> str:
    """The reasoning, up to the sentence that first gives a final answer. `A:` gives one on the last line only."""
    last_line = text.rstrip().rfind("\n") + 1
    matches = (match for pattern in (_BOX, _MARKER, _OTHER_STARTS) for match in pattern.finditer(text))
    starts = [match.start() for match in matches if not match[0].startswith("A:") or match.start() >= last_line]
    return whole_sentences(text[: min(starts)]) if starts else text.strip()


def whole_sentences(text: str) -> str:
    """The text without an unfinished last sentence, line or formula."""
    ends = [match.end() for match in _FORMULA_OR_END.finditer(text) if match["end"]]
    return text[: ends[-1]].strip() if ends else ""
