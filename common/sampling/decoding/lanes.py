"""The attention of decoding. A lane is one distinct sequence being written, with keys and values of its own.

Prompts stand in one or two tiers: a prefix that several prompts share, and the rest of each. A tier holds one
copy of each of its parts, which all the lanes below that part read in one product.

Keys and scores are in float32 on every device: where queries and keys have large biases, bfloat16 loses the scores.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import native
from ...scoring.tree.attention import Rule
from ...scoring.tree.layout import Path, overlaps, stacked
from ...scoring.tree.recurrent import ScanStep
from .prefix_cache import PrefixCache, States

TIER_TOKENS = 512
"""What a second tier must save to be worth its calls."""
GROWTH = 32
"""The least room that lanes grow by."""
PADDING = 2**30
"""As a distance, it is outside every window."""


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
    def __init__(
        self, cache: PrefixCache, parts: list[np.ndarray], part_of: np.ndarray, after: np.ndarray, device: torch.device
    ) -> None:
        """`after` has, for each prompt, its tokens that follow this tier."""
        index = torch.from_numpy(stacked(parts)).to(device)
        self.part_of, (self.parts, self.length) = part_of, index.shape
        self.ends, self.after = np.array([len(part) for part in parts])[part_of], after
        behind = self.ends[:, None] - np.arange(self.length)
        self.behind = np.where(behind > 0, behind + after[:, None], PADDING)
        """For each prompt, how far each key is from the first token that it writes."""
        self.states = {
            module: [key[index].transpose(1, 2).float().contiguous(), value[index].transpose(1, 2).contiguous()]
            for module, (key, value) in cache.states.items()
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

    def spans(self, prompts: list[int], reach: int) -> np.ndarray:
        """For each lane: its part, and where its keys start and end if it sees the last `reach` of its prompt."""
        spans = np.stack([self.part_of, (self.ends + self.after - reach).clip(0), self.ends], axis=1, dtype=np.int64)
        return spans[prompts]

    def product(self, x: Tensor, states: Tensor) -> Tensor:
        """[lanes, kv heads, heads per kv, m] times each lane's part of [parts, kv heads, m, n]."""
        if self.seats is not None:
            x = x.new_zeros(self.parts * self.width, *x.shape[1:]).index_copy_(0, self.seats, x)
        x = x.unflatten(0, (-1, self.width)).transpose(1, 2).flatten(2, 3) @ states
        x = x.unflatten(2, (self.width, -1)).transpose(1, 2).flatten(0, 1)
        return x if self.seats is None else x.index_select(0, self.seats)


class Lanes:
    _first_positions: Tensor
    _hidden: dict[int | None, Tensor | None]
    _spans: dict[int | None, list[np.ndarray]]

    def __init__(
        self, cache: PrefixCache, prompts: list[Path], places: list[np.ndarray], carried: list[States], most: int
    ) -> None:
        self.cache, self.prompts, self.places, self.most = cache, prompts, places, most
        self.like = next(iter(cache.states.values()))[0].new_empty(0)
        _, groups, common = _cut(prompts)
        shared = {group: own[:length] for group, own, length in zip(groups, places, common, strict=True)}
        rests = [own[length:] for own, length in zip(places, common, strict=True)]
        rest_lengths = np.array([len(rest) for rest in rests])
        self.tiers = [
            _Tier(cache, parts, part_of, after, self.like.device)
            for parts, part_of, after in (
                (list(shared.values()), groups, rest_lengths),
                (rests, np.arange(len(prompts)), 0 * rest_lengths),
            )
            if any(map(len, parts))
        ]
        self.own = {
            module: [x.new_zeros(len(prompts), x.shape[1], 0, x.shape[3]) for x in pair]
            for module, pair in self.tiers[0].states.items()
        }
        """Each layer's keys and values, as [lanes, kv heads, room, dim]."""
        self.carried = {module: torch.stack([states[module] for states in carried]) for module in carried[0]}
        """Each recurrent layer's state, as [lanes, ...]."""
        self.prompt_of = list(range(len(prompts)))
        self.length = self.room = 0
        self._starts = np.array([path.positions.max() + 1 for path in prompts])

    def finish(self, written: dict[int, list[int]]) -> None:
        """Hand these lanes, with the tokens that they have read, to the cache, if it has room."""
        start, lanes = self.cache.size, list(written)
        if not lanes or not self.length or start + len(lanes) * self.length > self.cache.limit:
            return
        index = torch.tensor(lanes, device=self.like.device)
        for module, pair in self.own.items():
            states = (x[:, :, : self.length].index_select(0, index).transpose(1, 2).flatten(0, 1) for x in pair)
            self.cache.write(start, module, *states)
        self.cache.size += len(lanes) * self.length
        for lane, added in zip(lanes, np.arange(start, self.cache.size).reshape(len(lanes), -1), strict=True):
            prompt = self.prompt_of[lane]
            path, places = self.prompts[prompt].extended(written[lane]), np.concatenate([self.places[prompt], added])
            self.cache.note(path, places)
            self.cache.note_states(path, places, {module: x[lane] for module, x in self.carried.items()})

    def advance(self, going: list[tuple[int, int]]) -> list[int]:
        """Take each living row's lane and next token, and set `tokens` and `positions`. Returns the rows' new lanes."""
        order = self._arrange(list(dict.fromkeys(going)))
        sources = [lane for lane, _ in order]
        if not self.length or sources != list(range(len(self.prompt_of))):
            self._move(sources, len(going))
            self._seat()
        if self.length == self.room:
            added = min(max(GROWTH, self.length // 2), self.most - self.length)
            self.room += added
            for pair in self.own.values():
                pair[:] = (F.pad(x[: len(going)], (0, 0, 0, added)) for x in pair)
        self.tokens = torch.tensor([token for _, token in order], device=self.like.device)
        self.positions = self._first_positions + self.length
        self.length += 1
        self._hidden = {window: x for window, x in self._hidden.items() if window is None}
        self._spans = {}
        lanes = {branch: lane for lane, branch in enumerate(order)}
        return [lanes[branch] for branch in going]

    def _arrange(self, branches: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Leave lanes where they are and put forks in the gaps, so that little is copied."""
        if not self.length:
            return branches
        staying = {branch[0]: branch for branch in reversed(branches)}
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
        for module, x in self.carried.items():
            if not self.length:
                self.carried[module] = x[sources + [0] * (rows - len(sources))]
            elif moves:
                x[targets] = x[origins]
        self.prompt_of = [self.prompt_of[lane] for lane in sources]

    def _seat(self) -> None:
        device = self.like.device
        for tier in self.tiers:
            tier.seat(self.prompt_of)
        self._behind = np.concatenate([tier.behind[self.prompt_of] for tier in self.tiers], axis=1)
        self._hidden = {}
        starts = torch.from_numpy(self._starts[self.prompt_of]).to(device)
        self._first_positions = starts.expand(*self.prompts[0].positions.shape[:-1], -1)

    def _unseen(self, window: int | None) -> Tensor | None:
        """The keys of the tiers that are padding or have left the window, for each lane."""
        if window not in self._hidden:
            hidden = self._behind + (self.length - 1) >= (window or PADDING)
            self._hidden[window] = (
                torch.from_numpy(hidden).to(self.like.device)[:, None, None] if hidden.any() else None
            )
        return self._hidden[window]

    def stores(self, module: Any, window: int | None) -> list[native.Store] | None:
        """What each lane sees, if the native kernels can read it."""
        if not native.takes_heads(*self.own[module]):
            return None
        if window not in self._spans:
            reach = (window or PADDING) - self.length
            own = np.array([(lane, max(0, -reach), self.length) for lane in range(len(self.prompt_of))], dtype=np.int64)
            self._spans[window] = [*(tier.spans(self.prompt_of, reach) for tier in self.tiers), own]
        pairs = [*(tier.states[module] for tier in self.tiers), self.own[module]]
        return [native.Store(k, v, spans) for (k, v), spans in zip(pairs, self._spans[window], strict=True)]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        if rule.plain and (stores := self.stores(module, rule.window)):
            return native.attend(query, key, value, stores, rule.scale)
        first = max(0, self.length - (rule.window or self.length))
        keys, values = (x[: len(key), :, first : self.length] for x in self.own[module])
        keys[:, :, -1], values[:, :, -1] = key, value
        grouped = (query.float() * rule.scale).unflatten(1, (key.shape[1], -1))  # [lanes, kv heads, heads per kv, dim]
        tiers = [] if first else self.tiers
        on_prompts = [tier.product(grouped, tier.states[module][0].mT) for tier in tiers]
        logits, own = torch.cat([*on_prompts, grouped @ keys.mT], dim=-1), keys.shape[2]
        if rule.cap:
            logits = logits.div_(rule.cap).tanh_().mul_(rule.cap)
        if tiers and (unseen := self._unseen(rule.window)) is not None:
            logits[..., :-own].masked_fill_(unseen, -torch.inf)
        weights = logits.softmax(-1)
        if rule.sinks is not None:
            weights *= (logits.logsumexp(-1) - rule.sinks.view(key.shape[1], -1)).sigmoid()[..., None]
        *on_tiers, on_own = weights.to(value.dtype).split([*(tier.length for tier in tiers), own], dim=-1)
        output = on_own @ values
        for tier, part in zip(tiers, on_tiers, strict=True):
            output += tier.product(part, tier.states[module][1])
        return output.flatten(1, 2)

    def scan(self, module: Any, step: ScanStep, x: Tensor, empty: Tensor) -> Tensor:
        state = self.carried[module][: len(x)]
        output, new = step(x[:, None], state, None)
        if new is not state:
            state.copy_(new)
        return output[:, 0]
