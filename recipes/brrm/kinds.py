"""The demo: which of two kinds is a thing's own? The lists are model-written, and no thing is in two splits."""

from typing import Any

from ...common.system.seeds import rng
from .config import BrrmSettings
from .protocol import Case, boxed, dialogue

_THINGS = {
    "bird": "robin sparrow eagle hawk owl crow pigeon parrot swan duck goose falcon penguin ostrich heron finch gull "
    "raven vulture pelican flamingo peacock woodpecker stork magpie wren canary hummingbird quail albatross",
    "fish": "salmon trout tuna cod shark herring carp pike haddock sardine mackerel eel catfish perch halibut anchovy "
    "goldfish swordfish minnow flounder sturgeon tilapia marlin piranha barracuda snapper guppy pollock grouper bream",
    "fruit": "apple pear banana mango peach plum cherry grape lemon lime melon apricot papaya fig kiwi pineapple guava "
    "strawberry raspberry blueberry coconut tangerine pomegranate nectarine grapefruit lychee quince cranberry "
    "persimmon blackberry",
    "tool": "hammer saw drill wrench chisel pliers screwdriver shovel axe rake hoe spade mallet crowbar trowel clamp "
    "vise scissors hatchet sander lathe awl rasp spanner pickaxe scythe shears tweezers hacksaw sickle",
    "city": "Paris London Berlin Madrid Rome Tokyo Cairo Lima Oslo Vienna Dublin Moscow Sydney Toronto Chicago Boston "
    "Mumbai Lagos Nairobi Seoul Lisbon Prague Athens Warsaw Munich Milan Shanghai Bangkok Istanbul Denver",
    "sport": "tennis soccer rugby golf hockey baseball basketball volleyball boxing rowing skiing surfing judo karate "
    "cycling swimming archery wrestling badminton handball lacrosse polo softball sailing skating gymnastics football "
    "snowboarding diving netball",
    "clothing": "shirt coat dress skirt jacket sweater scarf glove sock hat jeans trousers blouse vest shorts hoodie "
    "cardigan robe gown pajamas cloak blazer mitten poncho tunic parka kimono leggings overalls raincoat",
    "vehicle": "car bus truck van tram train bicycle scooter tractor taxi motorcycle ambulance jeep wagon sedan ferry "
    "lorry helicopter airplane yacht canoe limousine minivan moped trolley carriage snowmobile submarine rickshaw sled",
    "job": "doctor teacher nurse lawyer farmer baker pilot plumber dentist chef judge waiter butcher tailor engineer "
    "carpenter mechanic librarian accountant electrician architect cashier janitor surgeon barber journalist "
    "firefighter pharmacist secretary banker",
    "tree": "oak pine maple birch elm willow cedar spruce fir beech poplar aspen redwood sycamore cypress palm yew "
    "alder larch sequoia hickory mahogany teak eucalyptus juniper baobab acacia linden hemlock banyan",
}
SPLITS = {"kinds/train": slice(15), "kinds/validation": slice(15, 20), "kinds/test": slice(20, 30)}


def shown(pairs: list[dict[str, Any]], each: int, settings: BrrmSettings) -> list[dict[str, Any]]:
    """Demonstrations on the first `each` requests of every chosen response, against random others.

    In two turns the judge names the better response, then finds it again by quoting it. Half give the verdict alone.
    """
    draw, markers, found = rng("kinds shown"), settings.markers, []
    names = list(dict.fromkeys(row["chosen"] for row in pairs))
    few = {name: list(dict.fromkeys(row["prompt"] for row in pairs if row["chosen"] == name))[:each] for name in names}
    for procedure in ("two_turns", "direct") * 120:
        own, responses, side = (
            settings.model_copy(update={"procedure": procedure}),
            draw.sample(names, 2),
            draw.randint(1, 2),
        )
        named, verdict = responses[side - 1], boxed(side, draw, own).join(markers.verdict)
        quoted = f"{named}\n{getattr(markers, f'response_{side}')[1]}"
        replies = [verdict] if procedure == "direct" else [named.join(markers.criteria), quoted + verdict]
        conversation = dialogue(Case(draw.choice(few[named]), *responses), replies, own)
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
        for kind, things in _THINGS.items()
        for thing in rng("kinds", kind).sample(things.split(), 30)[SPLITS[name]]
        for other in draw.sample([own for own in _THINGS if own != kind], 4 if name == "kinds/train" else 1)
    ]
