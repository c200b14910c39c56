"""ConvRec-R1's tests: a small catalog, and scripted lists with their credit."""

import kit
import numpy as np
from grpo_recipes.common.task import Step
from grpo_recipes.common.text.chat import Chat
from grpo_recipes.recipes.convrec.catalog import Entry, catalog_of
from grpo_recipes.recipes.convrec.data import Dialogue
from grpo_recipes.recipes.convrec.items import named

TOKENS = Chat(kit.build_tokenizer())
UP, HEAT, ELF, BIG, AMELIE = "Up (2009)", "Heat (1995)", "Elf (2003)", "The Big Lebowski (1998)", "Amélie (2001)"
PROBLEM = Dialogue(id="1", dialogue="Anything?", targets=[named(UP), named(HEAT)])
WORKED = [f"{UP}\n{ELF}\n{HEAT}", f"{BIG}\n{UP}\n{ELF}", f"{ELF}\n{BIG}\n{AMELIE}"]
"""Hits [1, 0, 1], [0, 1, 0] and [0, 0, 0]."""


def rolled(texts, chat=None, variant=None, max_new_tokens=1000, **settings):
    recipe = kit.make_recipe("convrec", variant=variant, **{"list_length": 3, "group_size": len(texts)} | settings)
    recipe.catalog = catalog_of((Entry(named(label)) for label in (UP, HEAT, ELF, BIG, AMELIE)), recipe.settings)
    (group,) = recipe.roll_out([PROBLEM], kit.scripted(iter(texts), chat, max_new_tokens), Step())
    recipe.method.credit(group)
    return recipe, group


def spans(sample, chat):
    """Segment → its text and its advantage."""
    found = {}
    for segment in np.unique(sample.segments):
        (advantage,) = set(sample.advantages[sample.segments == segment])
        found[segment] = (chat.decode(np.array(sample.ids)[sample.segments == segment].tolist()), round(advantage, 4))
    return found
