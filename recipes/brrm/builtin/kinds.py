"""The demo: the judge reads a thing and two categories, and picks the right one. No thing is in two splits."""

from typing import Any

from ....common.system.seeds import rng
from ....data.things import KINDS, things
from ..config import BrrmSettings
from ..protocol import Case, boxed, dialogue

SPLITS = {"kinds/train": slice(15), "kinds/validation": slice(15, 20), "kinds/test": slice(20, 30)}


def shown(pairs: list[dict[str, Any]], each: int, settings: BrrmSettings) -> list[dict[str, Any]]:
    """Demonstrations on the first `each` requests of every chosen response, against random others.

    In two turns the judge names the better response, then finds it again by quoting it. Half give the verdict alone.
    """
    draw, markers, found = rng("kinds shown"), settings.markers, []
    names = list(dict.fromkeys(row["chosen"] for row in pairs))
    few = {name: list(dict.fromkeys(row["prompt"] for row in pairs if row["chosen"] == name))[:each] for name in names}
    for procedure in ("two_turns", "direct") * 120:
        variant = settings.model_copy(update={"procedure": procedure})
        responses, side = draw.sample(names, 2), draw.randint(1, 2)
        named, verdict = responses[side - 1], boxed(side, draw, variant).join(markers.verdict)
        quoted = f"{named}\n{getattr(markers, f'response_{side}')[1]}"
        replies = [verdict] if procedure == "direct" else [named.join(markers.criteria), quoted + verdict]
        conversation = dialogue(Case(draw.choice(few[named]), *responses), replies, variant)
        found.append({"messages": [said.as_dict() for said in conversation]})
    return found


def rows(name: str, settings: BrrmSettings) -> list[dict[str, Any]] | None:
    if name == "kinds/shown":
        return shown(rows("kinds/train", settings) or [], 1, settings)
    if name not in SPLITS:
        return None
    draw = rng(name)
    return [
        {"prompt": thing, "chosen": kind, "rejected": other}
        for thing, kind in things(SPLITS[name])
        for other in draw.sample([kind_name for kind_name in KINDS if kind_name != kind], 3)
    ]
