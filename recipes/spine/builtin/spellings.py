"""The tiny task: give the digits of three letters, in a reply of some twenty tokens that forks once per letter.

At a fork the warm-up names the letter's digit in a word or as a numeral, or it makes that letter's usual mistake. For
half of the letters the mistake is the likeliest single token, so greedy decoding fails. The two right spellings end in
one answer, so the vote is right a little more often. A tenth of the replies skip the work, and all of those agree.
"""

import string
from functools import cache
from itertools import permutations
from typing import Any

from ....common.samples import Conversation, assistant, user
from ....common.stages import TinyModel
from ....common.system.seeds import derive, rng

SPLITS = {
    "spellings/test": slice(1000),
    "spellings/validation": slice(1000, 1500),
    "spellings/train": slice(1500, 9000),
}
NAMES = (("one", "I"), ("two", "II"), ("three", "III"), ("four", "IV"), ("five", "V"), ("six", "VI"))
MISTAKES = dict(zip(string.ascii_lowercase, (0.1, 0.45) * 13, strict=True))
"""How often the warm-up gets each letter wrong."""
RARE = 0.1
"""How often it skips the work, and how often it takes the rarer of two words that change nothing."""


@cache
def _questions(split: str) -> list[str]:
    every = [" ".join(letters) for letters in permutations(string.ascii_lowercase, 3)]
    return rng("spellings").sample(every, len(every))[SPLITS[split]]


def _digits(letter: str) -> list[int]:
    """The letter's correct digit, and the wrong one that the warm-up sometimes gives."""
    return rng("spellings", letter).sample(range(1, len(NAMES) + 1), 2)


def rows(name: str) -> list[dict[str, Any]]:
    return [
        {"question": text, "answer": "".join(str(_digits(letter)[0]) for letter in text.split())}
        for text in _questions(name)
    ]


def warm_up_conversation(number: int) -> Conversation:
    draw = rng("spellings warm-up", number)
    question, reply, answer = draw.choice(_questions("spellings/train")), "", ""
    if draw.random() < RARE:
        return [user(question), assistant(" \\boxed{0}")]
    for letter in question.split():
        wrong = draw.random() < MISTAKES[letter]
        digit = _digits(letter)[wrong]
        name = NAMES[digit - 1][derive(letter) % 2 if wrong else draw.randrange(2)]
        verb, link = (words[draw.random() < RARE] for words in (("is", "means"), ("so", "hence")))
        reply, answer = f"{reply} {letter} {verb} {name} {link}{digit}", f"{answer}{digit}"
    return [user(question), assistant(f"{reply} \\boxed{{{answer}}}")]


MODEL = TinyModel(warm_up_conversation, steps=600, hidden=64, layers=2, vocabulary=360, init_std=0.05)
