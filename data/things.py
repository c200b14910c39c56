"""Thirty things of each of ten kinds, for two demos. The lists are model-written."""

from ..common.system.seeds import rng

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
KINDS = list(_THINGS)


def things(part: slice) -> list[tuple[str, str]]:
    """(thing, kind) pairs: the given slice of each kind's things, after a fixed shuffle."""
    return [(thing, kind) for kind in KINDS for thing in rng("kinds", kind).sample(_THINGS[kind].split(), 30)[part]]
