"""Normalising short answers and labels, and finding the label that a reply chooses."""

import re
import unicodedata
from collections.abc import Iterable, Iterator

_TYPESET = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'")
    | dict.fromkeys("“”„«»「」", '"')
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212", "-")
    | dict.fromkeys("\u200b\ufeff", "")
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
)
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
"""A letter of a script that separates words with spaces."""
_DENIES = (
    rf"(?<!{_LETTER})(?:not(?! only)|no(?! doubt)|non|none|nothing|never|neither|nor|cannot|hardly|barely|scarcely"
    r"|without(?! a doubt| doubt)|except|(?<!no )(?<!without )(?<!without a )doubt|unlikely|anti|if|whether|far from"
    r"|(?:is|was|are|do|does|did|would|ca)nt|(?:any|every)thing but|(?:rather|other|less) than|instead of"
    r"|(?:opposite|reverse|absence|devoid|lack) of|lacks|rul(?:es?|ed|ing) out|rejects?|fails to"
    rf"|(?:wrong|incorrect|mistake|false) to|nicht|kein\w*+|pas|não|niet|nie|не)(?!{_LETTER})"
    r"|n['`]t\b|~~|[不没沒无無未]|非(?!常)"
)
DENIED_AFTER = re.compile(
    r"""(?i)["'*`) ]{0,4}(?:(?:is|was|would be|seems) (?:not|wrong|incorrect|false|unlikely|ruled out)\b"""
    r"|(?:is|was)n't|(?:does|would)(?: not|n't) (?:fit|apply|match|be)"
    r"|[?:.,=-]{1,3} ?(?:i (?:guess|think) )?(?:no|not|nope|false)(?: wait\b|, wait\b|[.!]|$|(?=\n))"
    r"|(?:では|じゃ)(?:ない|ありません)|[이가]? ?아[니닙])"
)
_ENDS_CLAUSE = r"[.;!?。\n]|\b(?:but|so|because|therefore|hence|thus)\b|而是|但是"
_SENTENCE = re.compile(r".+?(?:[.!?](?=\s)|。|\n|\Z)", re.DOTALL)
_HEADING = re.compile(r"^\s*+(?:[-*•]\s|#+\s|\d+[.)]\s|[\w *]{1,20}:)")
_BEFORE_REASON = re.compile(
    r"(?i),? (?:because|since)\b| [-\u2013—] |—|: | \(|, (?=(?:as|it|this|that|the|there|they|i)\b)"
)
RETRACTION = re.compile(r"(?im)(?:^|[.!] )\W{0,9}(?:no,? )?(?:actually|wait|correction|or maybe|on second thought)\b")
HEDGE_WORDS = re.compile(r"(?i)\b(?:or|actually|wait|instead|alternatively|maybe|perhaps|possibly|correction|either)\b")


def _spelled(text: str) -> str:
    return unicodedata.normalize("NFC", text).translate(_TYPESET).casefold()


def plain_text(text: str) -> str:
    """Without letter case, spacing, typeset signs, enclosing quotes and end punctuation. `2.0` is `2`."""
    spaced = " ".join(_spelled(text).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", spaced.lstrip("*`\"' ").rstrip("*`\"'.,;:!?。 ") or spaced)


def _as_words(text: str) -> str:
    return re.sub(r"\\?_|(?<=[^\W\d])-(?=[^\W\d])", " ", _spelled(text))


def label_key(text: str) -> str:
    """`Card arrival.`, `(card-arrival)` and `card_arrival` are one label."""
    key = plain_text(_as_words(text))
    enclosed = re.fullmatch(r"[(\[]([^()\[\]]+)[)\]]|(\w)\)", key)
    return plain_text(enclosed[1] or enclosed[2]) if enclosed else key


class LabelFinder:
    """Finds the label that a reply chooses, in a single pass that tracks negation."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = {label_key(label): label for label in labels}
        # Longest first, so that `not spam` is not read as `spam`. A lone letter in a sentence is a word.
        keys = sorted((key for key in self.labels if len(key) > 1 or key.isdigit()), key=len, reverse=True)
        # So is the `no` of `no idea`.
        ending = dict.fromkeys(("no", "non", "none", "not"), r"(?! (?!because|since|it\b)\w)")
        words = "|".join(re.escape(key) + ending.get(key, "") for key in keys) or "(?!)"
        label = rf"(?<!{_LETTER})(?<!-)(?<!\d[.,])(?P<label>{words})(?:\.0+)?(?!{_LETTER}|[.,-]\d)"
        self._token = re.compile(rf"{label}|(?P<denies>{_DENIES})|(?P<ends>{_ENDS_CLAUSE})|,")

    def mentions(self, text: str) -> Iterator[tuple[str, bool, bool]]:
        """For each mentioned label: its key, whether it may be negated or questioned, and whether it clearly is."""
        text = re.sub(r"[^\S\n]+", " ", _as_words(re.sub(r"(?i)\bun-", "not ", text)))
        denial, spent = None, False
        for token in self._token.finditer(text):
            if token["label"]:
                gap = text[denial : token.start()] if denial is not None and token.start() - denial < 30 else ","
                beside = (len(gap.split()) < 2 and "," not in gap) or bool(DENIED_AFTER.match(text, token.end()))
                yield token["label"], beside or denial is not None or text.startswith("?", token.end()), beside
                spent = True
            elif token["denies"]:
                denial, spent = token.end(), False
            elif token["ends"] or spent:  # A comma ends a denial only after the label that it denied.
                denial = None

    def find(self, text: str, marked: bool = False) -> str | None:
        """A label that stands alone, or else the only one mentioned and not negated. `marked` text starts with it."""
        if self.labels.get(label_key(text)) == text.strip():  # Even one that is itself a question.
            return text.strip()
        text = text if label_key(text) in self.labels else re.sub(r"(?<=\d)(?:/| out of )\d+", "", text)
        sentences = [part for part in _SENTENCE.findall(text) if part.strip()]
        if not sentences:
            return None
        lines = list(filter(str.strip, text.splitlines()))
        stated = [part for part in dict.fromkeys([text, *lines, *sentences]) if not part.rstrip().endswith("?")]
        bare = [_HEADING.sub("", part) for part in stated]
        starts = dict.fromkeys([sentences[0], _HEADING.sub("", sentences[0]), *lines[1:]])
        heads = [_BEFORE_REASON.split(part, maxsplit=1)[0] for part in starts]
        heads = [part for part in heads if not part.rstrip().endswith("?")]
        if self.labels.keys().isdisjoint(map(label_key, heads[:2])):
            heads = []
        whole, *others = (set(map(label_key, way)) & self.labels.keys() for way in ([text], stated, bare, heads))
        if whole and not text.rstrip().endswith("?"):
            return self.labels[whole.pop()]
        mentions = list(self.mentions(text))
        named = {key for key, doubted, _ in mentions if not doubted}
        if found := next(filter(None, others), None):
            if HEDGE_WORDS.search(text) or re.match(r"\s*\d+\. ", text):  # `1.` may number a list.
                found |= named
        elif marked:
            found = {key for key, doubted, _ in self.mentions(sentences[0]) if not doubted}
        else:
            found = named - {key for key, doubted, _ in mentions if doubted}
        denied = {key for key, _, beside in mentions if beside}
        return self.labels[found.pop()] if len(found) == 1 and not found & denied else None
