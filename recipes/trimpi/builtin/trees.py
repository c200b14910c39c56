"""ClevrPolicy's decision trees: growing one, following it through a scene, and writing it out."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, count, groupby
from typing import Any

from ....common.samples import Picture
from ....common.system.seeds import rng
from ..config import ATTRIBUTE_OF, ClevrSettings

Thing = dict[str, Any]
"""An object: its four attributes, and its centre `x`, `y` and radius `r` as shares of the scene's width."""
Parts = tuple[str | Picture, ...]
NAMES = ("Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Larch", "Maple", "Oak", "Willow")


@dataclass(frozen=True)
class Node:
    """Is there an object with `value`, among those that passed the tests above? A leaf is a case number."""

    value: str
    yes: "Node | int"
    no: "Node | int"
    pictured: bool = False


@dataclass(frozen=True)
class Check:
    """One test on the way to an outcome."""

    section: str
    wanted: tuple[str, ...]
    found: bool


def grow(draw: random.Random, depth: int, values: Sequence[str], pictured: float = 0.0) -> Node:
    """Below a true edge the tested attribute is not tested again, and below a false edge its value."""
    numbers = count()

    def branch(levels: int, allowed: list[str]) -> Node | int:
        if not levels or not allowed:
            return next(numbers)
        attribute = draw.choice(sorted({ATTRIBUTE_OF[value] for value in allowed}))
        value = draw.choice([value for value in allowed if ATTRIBUTE_OF[value] == attribute])
        yes = branch(levels - 1, [other for other in allowed if ATTRIBUTE_OF[other] != attribute])
        no = branch(levels - 1, [other for other in allowed if other != value])
        return Node(value, yes, no, draw.random() < pictured)

    tree = branch(depth, list(values))
    assert isinstance(tree, Node)
    return tree


def outcomes(node: Node | int) -> list[int]:
    return [node] if isinstance(node, int) else outcomes(node.yes) + outcomes(node.no)


def policy_names(settings: ClevrSettings) -> list[str]:
    return [f"{NAMES[i % len(NAMES)]}{i // len(NAMES) or ''}" for i in range(settings.policies)]


def named_tree(name: str, settings: ClevrSettings, changed: bool = False) -> Node:
    """The policy of that name. `changed` gives the different tree that the override test uses."""
    return _tree(name, settings.seed, settings.depth, tuple(settings.values), settings.pictured, changed)


@lru_cache(maxsize=4096)
def _tree(name: str, seed: int, depth: int, values: tuple[str, ...], pictured: float, changed: bool) -> Node:
    return grow(rng("clevr policy", name, seed, changed), depth, values, pictured)


def follow(tree: Node, things: Sequence[Thing]) -> tuple[list[Check], str]:
    """The oracle: the tests made and the outcome. A true edge narrows the objects, and a false one keeps them."""
    node: Node | int = tree
    wanted: tuple[str, ...] = ()
    checks, section = [], "1"
    while isinstance(node, Node):
        value = node.value
        matching = [thing for thing in things if thing[ATTRIBUTE_OF[value]] == value]
        checks.append(Check(section, (*wanted, value), bool(matching)))
        if matching:
            node, section, wanted, things = node.yes, f"{section}.1", (*wanted, value), matching
        else:
            node, section = node.no, f"{section}.2"
    return checks, f"Case {node}"


def wrong_turn(tree: Node, right: int, given: int) -> tuple[int, bool] | None:
    """Where the path to case `given` leaves that to `right`: the test's depth, from 1, and whether it took `yes`."""
    node: Node | int = tree
    depth = 1
    while isinstance(node, Node):
        took, expected = (case in outcomes(node.yes) for case in (given, right))
        if took != expected:
            return depth, took
        node, depth = node.yes if expected else node.no, depth + 1
    return None


def height(node: Node | int) -> int:
    return 0 if isinstance(node, int) else 1 + max(height(node.yes), height(node.no))


def phrase(values: Sequence[str]) -> str:
    """Such as `small cyan object` or `metal cube`."""
    named = {ATTRIBUTE_OF[value]: value for value in values}
    return " ".join([*(named[a] for a in ("size", "color", "material") if a in named), named.get("shape", "object")])


def trace(checks: Sequence[Check], style: str) -> str:
    if style == "terse":
        return " ".join(f"{check.wanted[-1]} {'yes' if check.found else 'no'}" for check in checks)
    return " ".join(f"Condition {c.section}: there is {'a' if c.found else 'no'} {phrase(c.wanted)}." for c in checks)


def query(name: str, style: str) -> str:
    return name if style == "terse" else f"Which case does policy {name} give for this image?"


def render(name: str, tree: Node, style: str, crop: Callable[[str], Picture]) -> Parts:
    """The tree as a policy's text and images. `crop` returns an image of an object that has a given value."""
    pieces = [name, *_terse(tree, crop)] if style == "terse" else [_INTRODUCTION.format(name), *_prose(tree, "1", crop)]
    runs = groupby(pieces, lambda piece: isinstance(piece, str))
    return tuple(chain.from_iterable(["".join(map(str, run))] if is_text else run for is_text, run in runs))


_INTRODUCTION = (
    "# Policy {}\nStart at condition 1 with all objects in the image. When a condition holds, "
    "keep only the objects that meet it. Go on until you reach a case."
)


def _terse(node: Node | int, crop: Callable[[str], Picture]) -> Iterator[str | Picture]:
    """Each test, then its true branch, then its false one. Cases are numbered in that order."""
    if isinstance(node, Node):
        yield crop(node.value) if node.pictured else f" {node.value}"
        yield from _terse(node.yes, crop)
        yield from _terse(node.no, crop)


def _prose(node: Node, section: str, crop: Callable[[str], Picture]) -> Iterator[str | Picture]:
    branches = {f"{section}.1": node.yes, f"{section}.2": node.no}
    yes, no = (f"answer Case {to}" if isinstance(to, int) else f"go to {name}" for name, to in branches.items())
    yield f"\nCondition {section}: is there an object whose {ATTRIBUTE_OF[node.value]} is "
    yield from ("that of the object in the middle of ", crop(node.value)) if node.pictured else (node.value,)
    yield f"? If so, {yes}. If not, {no}."
    for name, branch in branches.items():
        if isinstance(branch, Node):
            yield from _prose(branch, name, crop)
