"""The attention of decoding. A lane is one distinct sequence being written, with keys and values of its own.

Prompts stand in one or two tiers: a prefix that several prompts share, and the rest of each. A tier holds one
copy of each of its parts, which all the lanes below that part read in one product.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .attention import stacked
from .history import History
from .tree import Path, overlaps

TIER_TOKENS = 512
"""What a second tier must save to be worth its calls."""
GROWTH = {False: 32, True: 128}
"""The least room that lanes grow by, without and with static shapes."""


def _cut(paths: list[Path]) -> tuple[int, np.ndarray, np.ndarray]:
    """The cheapest tiers for sorted prompts: their padded tokens, each prompt's group, and its shared length."""
    lengths, shared = np.array([len(path) for path in paths]), overlaps(paths)
    best = len(paths) * lengths.max(), np.zeros_like(lengths), np.zeros_like(lengths)
    for least in np.unique(shared[shared > 0]):
        starts = shared < least
        groups = starts.cumsum() - 1
        common = np.minimum.reduceat(np.where(starts, lengths, shared), np.flatnonzero(starts))
        common = common.clip(max=common[np.bincount(groups) > 1].max())
        tokens = len(common) * common.max() + len(paths) * (lengths - common[groups]).max()
        if tokens + TIER_TOKENS < best[0]:
            best = tokens + TIER_TOKENS, groups, common[groups]
    return best


def tier_tokens(paths: list[Path]) -> int:
    return _cut(paths)[0]


class _Tier:
    def __init__(self, history: History, parts: list[np.ndarray], part_of: np.ndarray, device: torch.device) -> None:
        index = torch.from_numpy(stacked(parts)).to(device)
        self.part_of, (self.parts, self.length) = part_of, index.shape
        self.padding = np.arange(self.length) >= np.array([len(part) for part in parts])[part_of, None]
        """For each prompt."""
        self.states = {
            module: [x[index].transpose(1, 2).contiguous() for x in pair] for module, pair in history.states.items()
        }
        self.device = device

    def seat(self, prompts: list[int]) -> None:
        """Give each lane a seat in a [parts, width] grid."""
        taken, places, parts = [0] * self.parts, [], self.part_of[prompts].tolist()
        for part in parts:
            places.append(taken[part])
            taken[part] += 1
        self.width = max(taken)
        seats = [part * self.width + place for part, place in zip(parts, places, strict=True)]
        self.seats = None if seats == list(range(self.parts * self.width)) else torch.tensor(seats, device=self.device)

    def product(self, x: Tensor, states: Tensor) -> Tensor:
        """[lanes, kv heads, heads per kv, m] times each lane's part of [parts, kv heads, m, n]."""
        if self.seats is not None:
            x = x.new_zeros(self.parts * self.width, *x.shape[1:]).index_copy_(0, self.seats, x)
        x = x.unflatten(0, (-1, self.width)).transpose(1, 2).flatten(2, 3) @ states
        x = x.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.seats is None else x.index_select(0, self.seats)


class Lanes:
    """With `static`, a step reads the same tensors as the one before it unless `advance` says otherwise.

    Then every row has its own lane, finished lanes idle until half are, and unwritten places are masked.
    """

    def __init__(
        self, history: History, prompts: list[Path], places: list[np.ndarray], most: int, static: bool
    ) -> None:
        self.history, self.prompts, self.places, self.most, self.static = history, prompts, places, most, static
        self.like = next(iter(history.states.values()))[0].new_empty(0)
        _, groups, common = _cut(prompts)
        shared = {group: own[:length] for group, own, length in zip(groups, places, common, strict=True)}
        rests = [own[length:] for own, length in zip(places, common, strict=True)]
        self.tiers = [
            _Tier(history, parts, part_of, self.like.device)
            for parts, part_of in ((list(shared.values()), groups), (rests, np.arange(len(prompts))))
            if any(map(len, parts))
        ]
        self.own = {
            module: [x.new_zeros(len(prompts), x.shape[1], 0, x.shape[2]) for x in pair]
            for module, pair in history.states.items()
        }
        """Each layer's keys and values, as [lanes, kv heads, room, dim]."""
        self.prompt_of = list(range(len(prompts)))
        self.length = self.room = 0
        self._starts = np.array([path.positions.max() + 1 for path in prompts])
        self._place = torch.zeros(1, dtype=torch.long, device=self.like.device)

    def finish(self, written: dict[int, list[int]]) -> None:
        """Hand these lanes, with the tokens that they have read, to the history, if it has room."""
        start, lanes = self.history.size, list(written)
        if not lanes or not self.length or start + len(lanes) * self.length > self.history.limit:
            return
        index = torch.tensor(lanes, device=self.like.device)
        for module, pair in self.own.items():
            states = (x[:, :, : self.length].index_select(0, index).transpose(1, 2).flatten(0, 1) for x in pair)
            self.history.write(start, module, *states)
        self.history.size += len(lanes) * self.length
        for lane, added in zip(lanes, np.arange(start, self.history.size).reshape(len(lanes), -1), strict=True):
            prompt = self.prompt_of[lane]
            self.history.note(
                self.prompts[prompt].extended(written[lane]), np.concatenate([self.places[prompt], added])
            )

    def advance(self, going: list[tuple[int, int, int]]) -> tuple[dict[int, int], bool]:
        """Take each living row's (row, lane, next token). Returns its new lane, and whether tensors were replaced."""
        branches = [(lane, token, row if self.static else 0) for row, lane, token in going]
        order = self._arrange(list(dict.fromkeys(branches)))
        sources = [lane for lane, _, _ in order]
        moved = not self.length or sources != list(range(len(self.prompt_of)))
        grown = self.length == self.room
        if moved:
            self._move(sources, len(going))
        if grown:
            added = min(max(GROWTH[self.static], self.length // 2), self.most - self.length)
            self.room += added
            for pair in self.own.values():
                pair[:] = (F.pad(x[: max(len(going), len(order))], (0, 0, 0, added)) for x in pair)
        if moved or grown:
            self._reshape()
        self.tokens.copy_(torch.tensor([token for _, token, _ in order]))
        self.positions.copy_(self._first_positions + self.length)
        self._place.fill_(self.length)
        self.bias[..., self.shared + self.length] = 0
        self.length += 1
        lanes = {branch: lane for lane, branch in enumerate(order)}
        return {row: lanes[branch] for (row, _, _), branch in zip(going, branches, strict=True)}, moved or grown

    def _arrange(self, branches: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
        """Leave lanes where they are and put forks in the gaps, so that little is copied."""
        if not self.length:
            return branches
        staying = {branch[0]: branch for branch in reversed(branches)}
        if self.static and 2 * len(branches) > len(self.prompt_of):
            return [staying.get(lane, (lane, 0, -1)) for lane in range(len(self.prompt_of))]
        spare = (branch for branch in branches if branch[0] >= len(branches) or staying[branch[0]] != branch)
        return [staying.get(lane) or next(spare) for lane in range(len(branches))]

    def _move(self, sources: list[int], rows: int) -> None:
        """There is space for every living row, since each may come to need a lane."""
        moves = [(new, old) for new, old in enumerate(sources) if new != old]
        targets, origins = torch.tensor(moves, dtype=torch.long, device=self.like.device).reshape(-1, 2).T
        for pair in self.own.values():
            for i, x in enumerate(pair):
                if not self.length:
                    pair[i] = x.new_zeros(rows, *x.shape[1:])
                elif moves:
                    x[targets, :, : self.length] = x[origins, :, : self.length]
        self.prompt_of = [self.prompt_of[lane] for lane in sources]

    def _reshape(self) -> None:
        lanes, device = len(self.prompt_of), self.like.device
        for tier in self.tiers:
            tier.seat(self.prompt_of)
        self.shared = sum(tier.length for tier in self.tiers)
        unwritten = np.broadcast_to(np.arange(self.room) >= self.length, (lanes, self.room))
        hidden = np.concatenate([*(tier.padding[self.prompt_of] for tier in self.tiers), unwritten], axis=1)
        self.bias = self.like.new_zeros(hidden.shape).masked_fill_(torch.from_numpy(hidden).to(device), -torch.inf)
        self.bias = self.bias[:, None, None]
        self.tokens = torch.zeros(lanes, dtype=torch.long, device=device)
        shape = (*self.prompts[0].positions.shape[:-1], lanes)
        self._first_positions = torch.from_numpy(self._starts[self.prompt_of]).to(device).expand(shape)
        self.positions = torch.zeros(shape, dtype=torch.long, device=device)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        seen = self.room if self.static else self.length
        keys, values = (
            x[: len(new)].index_copy_(2, self._place, new[:, :, None])[:, :, :seen]
            for x, new in zip(self.own[module], (key, value), strict=True)
        )
        grouped = (query * scale).unflatten(1, (key.shape[1], -1))  # [lanes, kv heads, heads per kv, dim]
        logits = [tier.product(grouped, tier.states[module][0].mT) for tier in self.tiers]
        weights = torch.cat([*logits, grouped @ keys.mT], dim=-1).add_(self.bias[..., : self.shared + seen]).softmax(-1)
        *on_tiers, on_own = weights.split([*(tier.length for tier in self.tiers), seen], dim=-1)
        output = on_own @ values
        for tier, part in zip(self.tiers, on_tiers, strict=True):
            output += tier.product(part, tier.states[module][1])
        return output.flatten(1, 2)
