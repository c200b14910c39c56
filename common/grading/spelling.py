"""Ways of writing a value that math-verify misreads: exponents, spaced digits, signs outside LaTeX, and units."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

DIGITS = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_EXPONENT = re.compile(r"(?<![\w.\\])(\d+\.?\d*|\.\d+)[eE]([+-]?\d{1,3})(?!\.?\d|[\^_])")
_PLAIN = re.compile(
    rf"(?P<sign>[+-]?) ?(?P<currency>\\?\$|[€£¥₹])? ?(?P<digits>[+-]?(?:{DIGITS}))"
    r"(?: ?(?:\\times|\\cdot|[x*]) ?10\^(?:\{ ?(?P<power>[+-]?\d{1,3}) ?\}|\(?(?P<bare>[+-]?\d{1,3})\)?))?"
)
_GROUPED = re.compile(r"(?<![\d.,^_{a-z])[1-9]\d{0,2}(?:(?: |'|\\, ?|\\ |\{,\}|,\\! ?)\d{3})+(?!\d)")
_SIGNS = {
    "−": "-",
    "–": "-",
    "×": r" \times ",
    "·": r" \cdot ",
    "÷": "/",
    "π": r"\pi ",
    "∞": r"\infty ",
    "°": r"^\circ ",
}
_SIGNS |= {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "\u222a": r"\cup ", "\u2044": "/"}
_ROOT = re.compile(r"([√∛]) ?(?:\(((?:[^()]|\([^()]*\))*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|\\?[a-zA-Z]+))")
_STYLE = r"\\(?:text|mbox|mathrm|textrm|textbf|mathbf|operatorname) ?\{([^{}]*)\}"
_SPACE = r"(?:\s|~|\\[ ,;:!])"
_TEXT_UNIT = re.compile(rf"(?P<head>.*?[\d}})a-z]){_SPACE}*(?P<unit>(?:{_STYLE}(?:\^\{{?-?\d\}}?)?(?:{_SPACE}|/)*)+)")
_WORD_UNIT = re.compile(r"[^\W\d_]+(?:\.|\^\{?-?\d\}?)?(?:[ /-][^\W\d_]+(?:\.|\^\{?-?\d\}?)?)*")
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
QUALIFIES = re.compile(
    r"(?i)n't\b|\b(or|nor|not|no|never|cannot|either|between|maybe|perhaps|possibly|might|least|most|than|except"
    r"|wrong|incorrect|false|pi|hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|half|halves|thirds?|twice"
    r"|quarters?|(four|fif|six|seven|eigh|nin|ten)ths?|factorial|plus|minus|negative|sin|cos|tan|log|ln|sqrt|root)\b"
)
"""Words that negate, hedge or modify a value next to them."""
_SPELLINGS = (
    "s sec second, min minute, h hr hour, day, week wk, month, year yr, mm millimeter millimetre, "
    "cm centimeter centimetre, m meter metre, km kilometer kilometre, inch inche, ft foot feet, yd yard, mi mile, "
    "mg milligram, g gram, kg kilogram kilo, lb pound £, oz ounce, ton tonne, ml milliliter millilitre, "
    "l liter litre, gal gallon, $ dollar usd, cent, € euro eur, ¥ yen yuan, ₹ rupee, degree deg, radian rad, "
    "% percent percentage pct, 2 square sq squared, 3 cubic cu cubed"
)
MEASURES = {name: spellings[0] for spellings in map(str.split, _SPELLINGS.split(",")) for name in spellings}
_SAME_NOUN = {"people": "person", "children": "child", "men": "man", "women": "woman"}


def _as_fraction(sign: re.Match[str]) -> str:
    above, below = unicodedata.normalize("NFKC", sign[0]).split("\u2044")
    return rf"\frac{{{above}}}{{{below}}}"


def tidy(answer: str) -> str:
    """The same answer without its full stop and delimiters, and with LaTeX for its signs."""
    text = re.sub(r"(?:\s|\\\\|\\noindent)+$", "", answer.strip())
    text = re.sub(r"(?<!\\)\\[()\[\]]", "", text)
    if len(re.findall(r"(?<!\\)\$", text)) > 1:  # A lone one is a currency sign.
        text = re.sub(r"(?<!\\)\$", "", text)
    text = re.sub(r"(?<![.\\])(?<!\\right)(?<![ap]\.m)\.$", "", " ".join(text.split())).strip()
    if styled := re.fullmatch(rf"{_STYLE}|\*\*(.+)\*\*", text):
        inner = (styled[1] or styled[2] or "").strip()
        text = inner if re.search(r"\d", inner) or styled[2] else text
    if not text.isascii():
        text = re.sub("[⁰¹²³⁴-⁹⁺⁻]+", lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
        text = re.sub("[¼-¾⅐-⅞]", _as_fraction, text)
        text = _ROOT.sub(lambda m: rf"\sqrt{'[3]' * (m[1] == '∛')}{{{m[2] or m[3] or m[4]}}}", text)
        text = " ".join(text.translate(str.maketrans(_SIGNS)).split())
    text = re.sub(r"(?<![\\\w])(pi\b|(?:sin|cos|tan|ln|log|exp)(?=\())", r"\\\1", text.replace("**", "^"))
    return _GROUPED.sub(lambda match: re.sub(r"\D", "", match[0]), text)


def without_exponents(text: str) -> str:
    """`4.5e3` → `4500`. The parser would take its `e` for Euler's number."""
    return _EXPONENT.sub(lambda match: format(Decimal(match[0]), "f"), text)


def may_mean_euler(text: str) -> bool:
    """`2e-1` may be 0.2, or one less than twice e."""
    return any(re.fullmatch(r"\d+e[+-][1-9]", match[0]) for match in _EXPONENT.finditer(text))


class Quantity(NamedTuple):
    head: str
    """The answer's text without its unit."""
    value: Fraction | None
    """The exact value if the answer is a plain number, and otherwise None."""
    unit: str = ""

    @property
    def is_percent(self) -> bool:
        return self.unit.casefold().replace("per cent", "%").partition(" ")[0] in ("%", "percent", "percentage", "pct")


def _is_unit(words: str) -> bool:
    first = re.split(r"[ /^.-]", words)[0]
    return (
        bool(_WORD_UNIT.fullmatch(words))
        and (len(first) > 2 or first.casefold() in MEASURES)
        and not QUALIFIES.search(re.sub(r"(?<=[a-z]) (squared|cubed)$", "", words))
        and not re.search(r"\band\b", words)
    )


def quantity(text: str) -> Quantity:
    """A tidy answer as a value and its unit: `$3.50`, `12 apples`, `2 million`, `\\frac{1}{2} \\text{ cm}^2`."""
    head, unit = text, ""
    if match := _TEXT_UNIT.fullmatch(text):
        words = re.sub(rf"{_STYLE}|{_SPACE}", r"\1 ", match["unit"]).split()
        head, unit = match["head"], " ".join(words).replace(" ^", "^").replace(" / ", "/")
    elif match := re.fullmatch(r"(.*?[\d}])(?: ?\\?([%€£])| ([^\W\d_].*))", text):
        head, unit = match[1], match[2] or match[3]
    number = _PLAIN.fullmatch(head)
    scale, _, rest = unit.partition(" ")
    factor = SCALES.get(scale, 1) if number else 1
    unit = rest if factor > 1 else unit
    if unit and not (unit in "%€£" or _is_unit(unit)):
        return Quantity(text, None)
    if number is None:  # After a formula, a letter or two is more likely a variable.
        is_unit = len(unit) > 2 or (unit and "\\" in text[len(head) :] and unit != "%")
        return Quantity(head, None, unit) if is_unit else Quantity(text, None)
    value = Decimal(f"{number['digits'].replace(',', '')}e{number['power'] or number['bare'] or 0}")
    exact = Fraction(value) * factor * (-1 if number["sign"] == "-" else 1)
    spelled = str(exact) if exact.denominator == 1 else format(Decimal(exact.numerator) / exact.denominator, "f")
    return Quantity(spelled, exact, f"{(number['currency'] or '').lstrip(chr(92))} {unit}".strip())


def _unit_words(unit: str) -> tuple[list[str], set[str]]:
    """The measures in order, with their powers first, and the other words."""
    spelled = re.sub(r"\bk[mp]+h\b", "km h", unit.casefold().replace("mph", "mi h") if "kmph" not in unit else unit)
    spelled = spelled.replace("per cent", "%")
    words = [w if w in MEASURES else w.removesuffix("s") for w in re.findall(r"[^\W\d_]+|[\d$€£¥₹%]", spelled)]
    measures = list(dict.fromkeys(MEASURES[word] for word in words if word in MEASURES))
    nouns = {_SAME_NOUN.get(word, word)[:4].rstrip("eiy") for word in words if word not in MEASURES and len(word) > 2}
    return sorted(measures, key=lambda name: not name.isdigit()), nouns - {"unit", "per", "th", "each", "tota"}


def same_unit(first: str, second: str) -> bool:
    """A missing unit fits any. Two that are given must name the same measure, or share a noun."""
    (measures, nouns), (others, other_nouns) = _unit_words(first), _unit_words(second)
    if not (measures or nouns) or not (others or other_nouns):
        return True
    if measures and others:
        return all(one == other for one, other in zip(measures, others, strict=False))
    return bool(nouns & other_nouns)


def stated_value(sentence: str) -> str | None:
    """The one value that a sentence states, with its unit. None if it has several, or denies or hedges it."""
    claim = re.split(r",? (?:because|since|which)\b", re.sub(_STYLE, r" \1 ", sentence))[0]
    if QUALIFIES.search(re.sub(r"\\[a-zA-Z]+", "", claim)) or re.search(
        r"(?i)\b(over|under|above|below|up to) \W*\d|\?", claim
    ):
        return None
    formulas = re.findall(r"\$([^$]+)\$|\\\((.+?)\\\)", claim)
    if len(formulas) == 1 and not re.search(r"\d", re.sub(r"\$[^$]+\$|\\\(.+?\\\)", "", claim)):
        return "".join(formulas[0])
    plain = without_exponents(tidy(claim))
    found = re.findall(rf"(?<![^\s(*])(-?(?:\\?\$|[€£¥₹])?(?:{DIGITS})(?:/\d+|\\?%)?)(?![^\s.,;!)*])( [a-z]+)?", plain)
    if len(found) != 1 or len(re.findall(r"\d[\d,./]*", plain)) != 1 or re.search(r"[=<>^+]|\\[a-zA-Z]", plain):
        return None
    value, word = found[0]
    return value + word if word.strip() in MEASURES or (word.endswith("s") and len(word) > 4) else value
