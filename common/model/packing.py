"""Cutting samples into forward passes by a token budget."""

from collections.abc import Sequence

from ..samples import Prompt, Sample

Pack = list[Sample]
"""Samples of one policy and temperature. Those with one prompt are adjacent."""


def by_prompt(samples: Sequence[Sample]) -> dict[Prompt, list[Sample]]:
    blocks: dict[Prompt, list[Sample]] = {}
    for sample in samples:
        blocks.setdefault(sample.prompt, []).append(sample)
    return blocks


def tokens_in(pack: Pack, shared: bool, image_cost: int = 0) -> int:
    """The tokens that a forward pass over the pack holds."""
    if shared:
        prompts = sum(len(prompt.ids) + image_cost * len(prompt.pictures) for prompt in by_prompt(pack))
        return prompts + sum(len(sample.ids) - 1 for sample in pack)
    longest = max((len(sample.prompt.ids) + len(sample.ids) for sample in pack), default=0)
    return sum(longest + image_cost * len(sample.prompt.pictures) for sample in pack)


def make_packs(samples: Sequence[Sample], budget: int, shared: bool, image_cost: int = 0) -> list[Pack]:
    """Packs within `budget`, except that no sample is ever cut.

    A prompt's samples stay in one pack whenever they fit in one, so that the prompt is computed once.
    """
    packs: list[Pack] = []
    for temperature in dict.fromkeys(sample.temperature for sample in samples):
        pack: Pack = []
        used = 0
        for block in by_prompt([s for s in samples if s.temperature == temperature]).values():
            for piece in _pieces(block, budget, shared):
                alone = tokens_in(piece, shared, image_cost)
                size = used + alone if shared else tokens_in(pack + piece, shared, image_cost)
                if not pack or size > budget:
                    pack, size = [], alone
                    packs.append(pack)
                pack += piece
                used = size
    return packs


def _pieces(block: list[Sample], budget: int, shared: bool) -> list[Pack]:
    if not shared:
        return [[sample] for sample in block]
    # A prompt near the budget would be repeated for every sample, so suffixes always get a quarter of it.
    room = max(budget - len(block[0].prompt.ids), budget // 4)
    pieces: list[Pack] = []
    used = 0
    for sample in block:
        used += len(sample.ids) - 1
        if not pieces or used > room:
            pieces.append([])
            used = len(sample.ids) - 1
        pieces[-1].append(sample)
    return pieces
