"""An item's name, and the ways in which a line of text can spell it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

LONGEST_LINE = 500
"""Characters of a line that are searched for a name."""
_YEAR = re.compile(r"\( ?(\d{4})\b[^()]*\)")
_NUMBERING = re.compile(r"^[#*_ ]*(\(?\d{1,3}[.):][*_]*(?!\d)|\d{1,3} -|[-*+•–] ) ?")
_QUOTED = re.compile(r"[\"“'\u2018](.+)[\"”'’]")
_ARTICLE = r", (the|an?|l[aeo]s?|l'|el|il|gli|de[rn]|die|das|det|une?|una|eine?)"
_OTHER_TITLE = re.compile(rf" \((a\.k\.a\. [^()]*|[^()]*{_ARTICLE})\)$")
_BREAK = re.compile(r" [-–—|] |: |—")
_SET_APART = re.compile(r"(?:[*_]{1,3}|[`\"“])(.+?)(?:[*_]{1,3}|[`\"”])( \(\d{4}\))?(?=$|[.,:—]| [^(])")
_ARTICLE_LAST = re.compile(rf"(.+?){_ARTICLE}(?: \([^()]*\))*(: .+)?")


@lru_cache(maxsize=2**18)
def _key(title: str) -> str:
    """MovieLens writes `Postman, The (Postino, Il)` for The Postman."""
    text = _OTHER_TITLE.sub("", folded(title))
    match = _ARTICLE_LAST.fullmatch(text)
    return f"{match[2]} {match[1]}{match[3] or ''}".replace("l' ", "l'", match[2] == "l'") if match else text


class Item(NamedTuple):
    title: str
    year: int | None = None

    @property
    def label(self) -> str:
        return self.title if self.year is None else f"{self.title} ({self.year})"

    @property
    def key(self) -> str:
        return _key(self.title)

    def years_from(self, other: "Item") -> int:
        """0 when either has no year."""
        return 0 if self.year is None or other.year is None else abs(self.year - other.year)

    def matches(self, other: "Item", tolerance: int) -> bool:
        return self.key == other.key and self.years_from(other) <= tolerance


def folded(title: str) -> str:
    return title.casefold().replace("’", "'")


def squeeze(text: str) -> str:
    return " ".join(text.split())


def plain_id(text: str) -> str:
    """A table with a gap in its id column saves 7 as `7.0`."""
    return re.sub(r"^(\d+)\.0+$", r"\1", text)


def named(text: str, year: object = None) -> Item:
    """An item of a data file: `Title (1999)`, or a title and a year of any type. Raises `ValueError`."""
    text, written = squeeze(text), str("" if year is None else year).strip()
    if not text:
        raise ValueError("an item has no title. Fill it in.")
    if written.lower() in ("", "nan", "n/a", "#n/a", "na", "none", "null", "\\n"):
        match = re.fullmatch(r"(.+?) ?\((\d{4})\)", text)
        return Item(match[1], int(match[2])) if match else Item(text)
    if not (match := re.fullmatch(r"(\d{1,4})(\.0*|-\d\d-\d\d.*)?", written)):
        raise ValueError(f"the year of '{text[:60]}' is '{written[:30]}'. Write a whole number, or leave it empty.")
    return Item(text.removesuffix(f" ({match[1]})"), int(match[1]))


def _unquoted(text: str) -> str:
    match = _QUOTED.fullmatch(text := text.strip(" *_"))
    return match[1].strip() if match else text


def splits(text: str) -> Iterator[tuple[str, list[str]]]:
    """At each dash or colon, from the last: the text before it, and the words up to the next one."""
    end = len(text)
    for found in reversed(list(_BREAK.finditer(text))):
        yield text[: found.start()], text[found.end() : end].split()
        end = found.start()


def is_prose(words: list[str]) -> bool:
    """Whether words read as a comment (`fits big hands`), not as part of a name (`XXL`, `2 litres`, `Part Two`)."""
    return any(word[0].isalpha() and not word[0].isupper() for word in words) and not words[0][0].isdigit()


def spellings(line: str) -> Iterator[tuple[str, list[str]]]:
    """The names that a line may start with, longest first. Each comes with the words after it, if ambiguous."""
    line = squeeze(line)[:LONGEST_LINE]
    for text in dict.fromkeys([line, _NUMBERING.sub("", line)]):
        plain = re.sub(r"\*\*|__|`", "", text)
        for whole in (text, _unquoted(plain), _unquoted(plain.removesuffix("."))):
            yield whole, []
        apart = _SET_APART.match(text)
        marked = apart and _unquoted(apart[1]).removesuffix(":") + (apart[2] or "")
        for start, words in splits(plain):
            if len(name := _unquoted(start)) > len(marked or ""):
                yield name, [] if named(name).year else words
        if marked:
            yield marked, []


def readings(line: str) -> Iterator[Item]:
    """The film that a line may name, from the most literal reading to the most cleaned.

    Titles such as `11.22.63`, `B*A*P*S` and `'71` look like numbering or marks, so only a catalog can choose.
    """
    line = squeeze(line)[:LONGEST_LINE]
    for text in dict.fromkeys([line, _NUMBERING.sub("", line)]):
        plain = _unquoted(re.sub(r"\*\*|__|`", "", text))
        for spelling in dict.fromkeys([text, plain]):
            yield Item(spelling)
            dated = _YEAR.search(spelling, 1)
            title, year = (spelling[: dated.start()].strip(), int(dated[1])) if dated else (spelling, None)
            yield Item(title, year)
            yield Item(_unquoted(title), year)
            if not dated:
                title = re.split(r" [-–—] ", title)[0]
                yield Item(_unquoted(title))
            yield Item(_unquoted(squeeze(re.sub(r"\([^()]*\)", " ", title))), year)
