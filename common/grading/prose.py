"""The one answer that a reply gives in ordinary words, with no box or marker around it."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from string import ascii_uppercase as LETTERS

from .answers import after_thinking, final_answer
from .labels import DENIED_AFTER, RETRACTION, LabelFinder, plain_text
from .spelling import DIGITS, MEASURES, SCALES, tidy, without_exponents

READ_CHARS = 2000
"""Only the end of a reply is read, so that a long one costs no more."""
_SENTENCE = re.compile(r".+?(?:[.!?]\**(?=\s)|。|\n|\Z)")
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(?!\s)([^$]+?)(?<![\s*])\$(?!\d)")
_VALUE = re.compile(rf"(?<![\w.])-?(?:\\?\$|[€£¥₹])?(?:\d+:\d\d|(?:\d+ )?\d+/\d+|{DIGITS})(?<!\.)(?: ?\\?%)?")
_HEDGE = re.compile(
    r"(?i)\b(?:or|nor|either|maybe|perhaps|possibly|probably|might|guess|unsure|unclear|whether|alternatively"
    r"|(?:could|may) (?:also )?(?:be|have)|not (?:sure|certain))\b|\?\W*$"
)
_SECOND_THOUGHT = re.compile(
    r"(?i)^\W*(?:or|no|maybe|perhaps|alternatively)\b|\b(?:not|n't) (?:sure|certain|right|correct|know)\b"
    r"|\b(?:is|be|was|am) (?:wrong|incorrect|mistaken)\b|\bguess|\b(?:could|may|might) (?:also )?be\b"
)
_DENIAL = re.compile(r"(?i)\b(?:not|never|cannot|neither|no longer|wrong|false|if|unless)\b|n['\u2019]t\b")
_RELATIVE_DENIAL = re.compile(r"(?i)\b(?:who|that|which)\b(?: \w+){0,2}(?: not|n't)\b(?=.*\b(?:is|are|was|were)\b)")
"""`The number who did not go is 5` denies nothing about 5."""
_CHANGES_BEFORE = re.compile(
    r"(?i)(?:\b(?:than|at least|at most|over|under|above|below|up to|minus|negative|twice|double|plus|times|root of"
    r"|half of|between)|[<>≤≥≠^√+/(]|\\[a-z]+\{?)[\s*$]*$"
)
_CHANGES_AFTER = re.compile(
    r"(?i)[\s*$]*(?:(?:squared|cubed|factorial|dozen|halves|thirds|fourths|fifths|pi|plus|minus|and a half)\b"
    r"|[\^+<>\\π])|[a-z]\b"
)
_LISTED = re.compile(r"\d[\s*$]*(?:, |[-\u2013;]|to\b|and\b)[\s*$]*\d")
_COPULA = r"(?:is|are|was|were|it's|that's|that would be)"
_CHOSEN_LETTER = re.compile(
    rf"(?:\b(?i:{_COPULA}|option|choice|choose|pick|select):? |^)[*(]*([A-Z])(?:[*).,:]|$| (?=is\b|because\b))"
)


def numbers_in(text: str) -> frozenset[Decimal]:
    return frozenset(Decimal(digits.replace(",", "")) for digits in re.findall(DIGITS, text))


def _sentences(reply: str) -> list[str]:
    visible = after_thinking(reply).strip()[-READ_CHARS:]
    visible = re.sub(r"(?s)\\\[.*?\\\]|\$\$.*?\$\$", lambda formula: " ".join(formula[0].split()), visible)
    visible = re.sub(r"(?m)^\s*(?:[-*•]|\d+[.)]|Step \d+:) +", "", visible)
    return [sentence.strip() for sentence in _SENTENCE.findall(visible) if sentence.strip()]


def _is_firm(sentence: str, later: Sequence[str]) -> bool:
    """Whether a sentence is neither hedged nor retracted by a later one."""
    return not _HEDGE.search(sentence) and not any(RETRACTION.search(s) or _SECOND_THOUGHT.search(s) for s in later)


def _denied(sentence: str, start: int, end: int) -> bool:
    clause = re.split(r"[,;] |\b(?:but|so|then)\b", sentence[:start])[-1]
    return bool(_DENIAL.search(_RELATIVE_DENIAL.sub("", clause)) or DENIED_AFTER.match(sentence, end))


def _is_formula(text: str) -> bool:
    return not re.search(r"[^\W\d_]{3}|[^\W\d_]{2}[:,]? \W?\w", re.sub(r"\\[a-zA-Z]+|sqrt|sin|cos|tan|log", "", text))


def offers_two_boxes(reply: str) -> bool:
    """As in `\\boxed{4} or \\boxed{5}`, at the end."""
    parts = reply.rsplit("\\boxed", 2)
    return len(parts) == 3 and bool(re.search(r"\}[^{}.\n]{0,30}\b(?:or|maybe|perhaps)\b[^{}.\n]{0,20}$", parts[1]))


def stated_number(reply: str, given: Collection[Decimal] = ()) -> str | None:
    """The value in the last sentence that has one. None if that offers several, or denies or hedges it.

    Among several, it is the one in bold, the one that ends an equation, or the only one that is not `given` in the
    question.
    """
    sentences = _sentences(reply)
    valued = [i for i, sentence in enumerate(sentences) if re.search(r"\d", sentence) or _FORMULA.search(sentence)]
    if not valued or not _is_firm(sentence := sentences[last := valued[-1]], sentences[last + 1 :]):
        return None
    earlier = sentences[last - 1] if last - 1 in valued else ""
    if _SECOND_THOUGHT.match(sentence) or all(re.fullmatch(r"\W*[\d.,/]+\W*", s) for s in (earlier, sentence)):
        return None
    formulas = [(next(filter(None, match.groups())), match) for match in _FORMULA.finditer(sentence)]
    if formulas and not numbers_in(sentence[formulas[-1][1].end() :]) - set(given):
        formula, match = formulas[-1]
        alone = "=" in formula or not numbers_in(sentence[: match.start()]) - set(given)
        if alone and not _denied(sentence, *match.span()) and not _CHANGES_BEFORE.search(sentence[: match.start()]):
            return formula.rpartition("=")[2].strip(" .") or None
    if _is_formula(bare := sentence.strip("*.! ")) and not re.search(r"\d, \d", bare):
        return bare.rpartition("=")[2].strip("* ") or None
    return _value_in(without_exponents(tidy(sentence.replace("**", "\0"))).replace("\0", "**"), given)


def _value_in(sentence: str, given: Collection[Decimal]) -> str | None:
    values = [value for value in _VALUE.finditer(sentence) if not _denied(sentence, *value.span())]
    bold = [span for span in _BOLD.finditer(sentence) if re.search(r"\d", span[1])]
    if bold:
        values = [value for value in values if bold[0].start() < value.start() < bold[-1].end()]
    if (equals := sentence.rfind("=")) >= 0 and len(values) > 1:
        values = [value for value in values if value.start() > equals]
    if len(values) > 1 and _LISTED.search(sentence, values[0].start(), values[-1].end()):
        return None
    if len({numbers_in(value[0]) for value in values}) > 1:
        values = [value for value in values if not numbers_in(value[0]) <= set(given)]
    if len({numbers_in(value[0]) for value in values}) != 1:
        return None
    value = values[-1]
    if _CHANGES_BEFORE.search(sentence[: value.start()].removesuffix("(")):
        return None
    word = re.match(r"\** ?([A-Za-z]+)\b", sentence[value.end() :])
    if word and (word[1] in SCALES or word[1] in MEASURES or word[1].removesuffix("s") in MEASURES):
        return f"{value[0]} {word[1]}"
    return None if _CHANGES_AFTER.match(sentence, value.end()) else value[0]


def states_text(reply: str, answer: str) -> bool:
    """Whether a reply's first or last sentence gives `answer` and nothing else: in bold, or as what something is."""

    def key(text: str) -> str:
        return re.sub(r"^(?:the|an?) ", "", plain_text(text.replace("**", "")))

    sentences = _sentences(reply)
    if not sentences or not _is_firm("", sentences[1:]) or len(set(map(key, _BOLD.findall(reply)))) > 1:
        return False
    concluding = [s for s in sentences[1:][-1:] if re.match(r"(?i)(?:so|therefore|thus|hence)\b|.*\*\*", s)]
    sentence = (concluding or sentences)[0]
    if _HEDGE.search(sentence) or _DENIAL.search(sentence):
        return False
    claim = re.split(r",? (?:because|since|which)\b| \(", sentence)[0]
    named = [claim[link.end() :] for link in re.finditer(rf"(?i)\b(?:{_COPULA}|by|called|named|in):? ", claim)]
    if not re.search(rf"\b(?:than|(?:and|but) .*\b{_COPULA})\b", claim):
        named += re.split(rf"\b{_COPULA} (?:the|an?)\b", claim, maxsplit=1)[:1]
    return key(answer) in map(key, _BOLD.findall(sentence) or named)


def stated_letter(reply: str, options: Sequence[str]) -> str | None:
    """The one option that a reply names in a sentence, by its letter or else by its text."""
    sentences, letters = _sentences(reply), LETTERS[: len(options)]
    if final_answer(reply) or not sentences or not _is_firm("", sentences[1:]):
        return None
    named = [(s, match) for s in sentences for match in _CHOSEN_LETTER.finditer(s) if match[1] in letters]
    if named:
        sentence, match = named[-1]
        others = set(re.findall(rf"(?<![\w'])[{letters}](?![\w'])", sentence[match.end(1) :])) - {match[1]}
        sure = not (others or _HEDGE.search(sentence) or _denied(sentence, match.start(1), match.end(1)))
        return match[1] if sure and len({match[1] for _, match in named}) == 1 else None
    found = None if _HEDGE.search(" ".join(sentences)) else LabelFinder(options).find(" ".join(sentences))
    return None if found is None else letters[options.index(found)]
