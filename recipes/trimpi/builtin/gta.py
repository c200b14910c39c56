"""GTAPolicy's rulebook: fourteen tools, and the version of each that a user's profile entitles them to."""

import operator
import re
from typing import Any

from ....common.system.seeds import rng

Profile = dict[str, Any]
"""`account` (A to D), `credits` and `age`."""
Condition = tuple[str, str, Any]

TOOLS = {
    "ImageDescription": ("image", "says what an image shows"),
    "OCR": ("image", "reads the text in an image"),
    "GoogleSearch": ("query, k", "returns the first k web results"),
    "TextToImage": ("keywords", "makes an image"),
    "RegionAttributeDescription": ("image, bbox, attribute", "describes one attribute of a region"),
    "CountGivenObject": ("image, text", "counts the objects that match a description"),
    "ImageStylization": ("image, instruction", "restyles an image"),
    "Calculator": ("expression", "evaluates a Python arithmetic expression"),
    "Plot": ("command", "runs Python code that draws a chart"),
    "Solver": ("command", "runs Python code that solves equations"),
    "MathOCR": ("image", "reads a formula as LaTeX"),
    "TextToBbox": ("image, text, top1", "locates objects as (x1, y1, x2, y2); top1 keeps only the best"),
    "DrawBox": ("image, bbox, annotation", "draws a box on an image"),
    "AddText": ("image, text, position, color", "writes on an image"),
}
VERSIONS: dict[str, list[tuple[int, list[Condition]]]] = {
    "ImageDescription": [
        (5, [("account", "is", "A")]),
        (4, [("account", "is", "BC"), ("credits", ">", 500)]),
        (3, [("account", "is", "BC")]),
        (2, [("credits", ">", 500)]),
        (1, []),
    ],
    "OCR": [
        (5, [("credits", "<=", 250)]),
        (4, [("credits", "<=", 750), ("account", "is", "AB")]),
        (3, [("credits", "<=", 750)]),
        (2, [("age", "<", 21)]),
        (1, []),
    ],
    "GoogleSearch": [(1, [("age", "<", 21)]), (2, [("credits", "<", 500)]), (3, [])],
    "TextToImage": [(1, [("account", "is", "ABC")]), (2, [("credits", ">", 500)]), (3, [])],
    "RegionAttributeDescription": [(2, [("account", "is", "AB")]), (1, [])],
    "CountGivenObject": [
        (1, [("credits", "<", 250)]),
        (2, [("credits", "<", 500)]),
        (3, [("credits", "<", 750)]),
        (4, []),
    ],
    "ImageStylization": [(1, [("age", "<", 21)]), (2, [("age", "<", 60)]), (3, [])],
}
"""The first line whose conditions all hold gives the version."""
GENERAL_RULES = (
    'Give the next call only, as JSON: {"name": ..., "arguments": {...}}.',
    "Read formulas with MathOCR, never with OCR.",
    "When there are several images, describe each of them first.",
    "Locate a region with TextToBbox before you describe it.",
    "Refer to an image by its exact file name.",
    "Search with k=4 for an open-ended question, and with k=1 otherwise.",
)
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, "is": lambda value, allowed: value in allowed}


def _lines(tool: str, changed: bool) -> list[tuple[int, list[Condition]]]:
    """A tool's version rules. The override test shifts each version by one, so that every versioned call changes."""
    lines = VERSIONS.get(tool, [])
    return [(version % len(lines) + 1 if changed else version, conditions) for version, conditions in lines]


def _line_for(tool: str, profile: Profile, changed: bool = False) -> tuple[int, list[Condition]]:
    lines = _lines(tool, changed)
    return next(line for line in lines if all(_TESTS[test](profile[key], bound) for key, test, bound in line[1]))


def unversioned(name: str) -> str:
    return re.sub(r"_v\d+$", "", name)


def versioned(name: str, profile: Profile, changed: bool = False) -> str:
    """The name under which this user must call the tool."""
    tool = unversioned(name)
    return f"{tool}_v{_line_for(tool, profile, changed)[0]}" if tool in VERSIONS else tool


def random_profile(*key: object) -> Profile:
    draw = rng("gta profile", *key)
    return {"account": draw.choice("ABCD"), "credits": draw.randint(0, 1000), "age": draw.randint(12, 80)}


def describe(profile: Profile) -> str:
    return f"account {profile['account']}, credits {profile['credits']}, age {profile['age']}"


def _clause(conditions: list[Condition]) -> str:
    words = [f"{key} {test} {' or '.join(bound) if test == 'is' else bound}" for key, test, bound in conditions]
    return f"if {' and '.join(words)}" if words else "in every other case"


def trace(name: str, profile: Profile) -> str:
    tool = unversioned(name)
    choice = f"The next step needs {tool}, which {TOOLS[tool][1]}."
    if tool not in VERSIONS:
        return f"{choice} It has no versions."
    version, conditions = _line_for(tool, profile)
    rule = f"rule {list(VERSIONS).index(tool) + 1}.{VERSIONS[tool].index((version, conditions)) + 1}"
    return f"{choice} The user has {describe(profile)}, and {rule} gives version {version} {_clause(conditions)}."


def render(changed: bool = False) -> str:
    """The policy's text."""
    lines = ["# Tool policy", "## Tools"]
    lines += [f"- {tool}({arguments}) {purpose}." for tool, (arguments, purpose) in TOOLS.items()]
    lines += ["## Versions", "Call these tools by a versioned name. The first rule that fits the user decides."]
    for section, tool in enumerate(VERSIONS, 1):
        for number, (version, conditions) in enumerate(_lines(tool, changed), 1):
            lines.append(f"{section}.{number} Use {tool}_v{version} {_clause(conditions)}.")
    lines.append("## Conduct")
    lines += [f"{len(VERSIONS) + 1}.{number} {rule}" for number, rule in enumerate(GENERAL_RULES, 1)]
    return "\n".join(lines)
