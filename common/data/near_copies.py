"""Near copies: rows with nearly the same words, and the same numbers and answer.

Only rows with equal numbers and answer are compared. Where there are many, each is compared with a fixed number of
neighbours in orderings by MinHash, so the work grows as the rows do.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, combinations

import numpy as np

from ..task import Problem

SHARED_WORDS = 0.75
"""The minimum Jaccard similarity of two rows' words."""
SHARED_WORDS_BESIDE_NUMBERS = 0.6
"""A lower minimum for rows that their numbers and answer already identify, so that names may differ."""
SHARED_CONTENT = 0.6
"""For other rows, also the minimum TF-IDF cosine. It separates rows that share only an instruction."""
FEW = 24
"""Up to this many rows are compared pair by pair."""
LONGEST_CHAIN = 50
HASHES, HASHES_PER_ORDERING, NEIGHBOURS = 32, 4, 2

_NUMBER = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\d_\u3040-\u30ff\u3400-\u9fff]+|[+*/^=<>]| - ")
"""Chinese and Japanese have no spaces, and are compared by character."""
Words = frozenset[str]


def _parsed(text: str) -> tuple[tuple[str, ...], Words]:
    text = unicodedata.normalize("NFKC", text).casefold()
    numbers = sorted(re.sub(r",|\.0+$", "", number) for number in _NUMBER.findall(text))
    return tuple(numbers), frozenset(_WORD.findall(text))


def near_copies(problems: Sequence[Problem]) -> list[list[int]]:
    """The indices of each set of near copies. The sets do not depend on the order of the rows."""
    alike: dict[tuple[tuple[str, ...], str], dict[Words, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, problem in enumerate(problems):
        if wording := problem.wording():
            numbers, words = _parsed(wording.text)
            if words:
                alike[numbers, repr((wording.answer, wording.rest))][words].append(place)
    total = sum(map(len, alike.values()))
    counts = Counter(chain.from_iterable(words for rows in alike.values() for words in rows))
    weights = {word: math.log((total + 3) / count) ** 2 for word, count in counts.items()}
    with_numbers: Counter[tuple[str, ...]] = Counter()
    for (numbers, _), rows in alike.items():
        with_numbers[numbers] += len(rows)

    found = []
    for (numbers, _), rows in alike.items():
        answered = problems[next(iter(rows.values()))[0]].wording().answer is not None  # type: ignore[union-attr]
        telling = bool(answered and numbers) and len(rows) <= FEW and with_numbers[numbers] <= max(4, total / 10)
        for family in _families(sorted(rows, key=sorted), weights, telling):
            if len(places := [place for words in family for place in rows[words]]) > 1:
                found.append(places)
    return found


def _families(rows: list[Words], weights: dict[str, float], telling: bool) -> Iterator[list[Words]]:
    from scipy.cluster.hierarchy import DisjointSet

    def weight(words: Words) -> float:
        return math.fsum(map(weights.__getitem__, words))

    def near(first: Words, second: Words) -> bool:
        both = first & second
        share = len(both) / (len(first) + len(second) - len(both))
        if telling:
            return share >= SHARED_WORDS_BESIDE_NUMBERS
        return share >= SHARED_WORDS and weight(both) >= SHARED_CONTENT * math.sqrt(weight(first) * weight(second))

    if len(rows) == 1:
        yield rows
        return
    joined = DisjointSet(range(len(rows)))
    for first, second in combinations(range(len(rows)), 2) if len(rows) <= FEW else _neighbours(rows, weights):
        if near(rows[first], rows[second]):
            joined.merge(first, second)
    for members in joined.subsets():
        family = [rows[member] for member in sorted(members)]
        # Rows that fill one template in every way are each near the next, and yet no copies of one problem.
        if len(family) > LONGEST_CHAIN and 2 * sum(near(family[0], words) for words in family) < len(family):
            yield from ([words] for words in family)
        else:
            yield family


def _neighbours(rows: list[Words], weights: dict[str, float]) -> Iterable[tuple[int, int]]:
    """Candidate pairs: neighbours in orderings by a MinHash that is weighted towards rare words."""
    vocabulary = {word: number for number, word in enumerate(sorted(set().union(*rows)))}
    speeds = np.array([weights[word] for word in vocabulary])
    flat = np.array([vocabulary[word] for words in rows for word in words])
    starts = np.cumsum([0, *map(len, rows[:-1])])
    draw = np.random.RandomState(0)  # Its stream is frozen, so a split is the same under every NumPy.
    hashes = np.array(
        [np.minimum.reduceat((draw.exponential(size=len(speeds)) / speeds)[flat], starts) for _ in range(HASHES)]
    )
    pairs: set[tuple[int, int]] = set()
    for start in range(HASHES):
        rolled = np.roll(hashes, start, axis=0)
        order = np.lexsort(rolled[:HASHES_PER_ORDERING])
        ordered = rolled[HASHES_PER_ORDERING:, order]  # The other hashes estimate how much neighbours share.
        for gap in range(1, NEIGHBOURS + 1):
            likely = (ordered[:, gap:] == ordered[:, :-gap]).mean(axis=0) >= 0.25
            pairs.update(zip(order[:-gap][likely].tolist(), order[gap:][likely].tolist(), strict=True))
    return pairs
