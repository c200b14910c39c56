"""Stage 1 at the paper's size, with a synthetic teacher and embeddings. Prints its peak memory.

Adjust stops after two iterations: all of its memory is in use from the first.
"""

import resource
import sys

import numpy as np
from grpo_recipes.recipes.convrec.catalog import Catalog, Entry
from grpo_recipes.recipes.convrec.config import ConvRecSettings
from grpo_recipes.recipes.convrec.data import Dialogue
from grpo_recipes.recipes.convrec.demonstrations import Writer
from grpo_recipes.recipes.convrec.items import Item

DIALOGUES, ITEMS, OUTSIDE, DIMENSIONS = 100_000, 7_404, 20_000, 384
random = np.random.default_rng(0)
items = [Item(f"A Film With the Number {i}", 2000) for i in range(ITEMS + OUTSIDE)]


def embed(texts):
    vectors = random.standard_normal((len(texts), DIMENSIONS), dtype=np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def reply(question):
    if "Rate every one" in question:
        return "\n".join(f"{k}: {k % 5 - 2}" for k in range(1, 101))
    return "\n".join(items[i].label for i in [*random.integers(ITEMS, size=17), *random.integers(len(items), size=3)])


rows = [
    Dialogue(id=str(i), dialogue=f"{i} " + "word " * 200, targets=[items[j] for j in random.choice(ITEMS, 3, False)])
    for i in range(DIALOGUES)
]
settings = ConvRecSettings(demonstrations={"adjust_iterations": 2})
writer = Writer(
    rows, Catalog(map(Entry, items[:ITEMS])), settings, lambda chats: [reply(c[0].text) for c in chats], embed
)
assert sum(len(row.demonstration) for row in writer.write()) == 20 * DIALOGUES
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(f"{DIALOGUES:,} dialogues, {ITEMS:,} items, {DIMENSIONS} dimensions: {peak / 1e9:.2f} GB")
