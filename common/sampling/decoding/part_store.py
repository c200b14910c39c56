"""The contiguous copy of prompts' keys and values that eager decoding attends to."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...scoring.tree.layout import NO_SLOTS, stacked

HEADROOM = 1.5
"""A copy that later turns continue is made this much longer than it must be."""
FEWEST_IN_USE = 0.75
"""A copy is made anew when a smaller share of its rows would be in use."""


class PartStore:
    """One row for each part of a prompt. A part that continues an earlier one takes its row, and adds what is new.

    So an episode's turn does not copy all the turns before it.
    """

    def __init__(self) -> None:
        self.kv: dict[Any, list[Tensor]] = {}
        """Each layer's keys in float32, and its values, as [rows, kv heads, room, dim]."""
        self.room = 0
        self.lengths = self._last_slots = NO_SLOTS

    def hold(self, source: dict[Any, list[Tensor]], parts: list[np.ndarray]) -> np.ndarray:
        """Copy parts, given by their slots in `source`, and return the row of each."""
        grid, lengths = stacked(parts), np.array([len(part) for part in parts])
        continued, held, count = self._continued(grid, lengths), self.lengths, len(self.lengths)
        self.lengths = self._last_slots = NO_SLOTS  # Should the copying fail, nothing is held.
        if continued and FEWEST_IN_USE * count <= len(parts) <= count and grid.shape[1] <= self.room:
            free = (row for row in range(count) if row not in continued.values())
            rows = np.array([continued[part] if part in continued else next(free) for part in range(len(parts))])
            starts = np.where([part in continued for part in range(len(parts))], held[rows], 0)
            columns = np.arange(grid.shape[1])
            part, column = np.nonzero((starts[:, None] <= columns) & (columns < lengths[:, None]))
            self._write(source, grid[part, column], rows[part], column)
        else:
            rows, count = np.arange(len(parts)), len(parts)
            self._fill(source, grid, int(grid.shape[1] * (HEADROOM if continued else 1)))
        self.lengths, self._last_slots = np.zeros((2, count), dtype=np.int64)
        self.lengths[rows], self._last_slots[rows] = lengths, grid[np.arange(len(parts)), lengths - 1]
        return rows

    def _continued(self, grid: np.ndarray, lengths: np.ndarray) -> dict[int, int]:
        """Part → the row that holds its beginning. Equal slots have equal ancestors, so the last one tells."""
        held = self.lengths
        fits = (held > 0) & (held <= lengths[:, None])
        matches = fits & (grid[:, (held - 1).clip(0, grid.shape[1] - 1)] == self._last_slots)
        part_of: dict[int, int] = {}
        for part in np.flatnonzero(matches.any(1)).tolist():
            part_of.setdefault(int((matches[part] * held).argmax()), part)
        return {part: row for row, part in part_of.items()}

    def _fill(self, source: dict[Any, list[Tensor]], grid: np.ndarray, room: int) -> None:
        self.kv, self.room = {}, room  # The old copy is freed first.
        slots = np.pad(grid, ((0, 0), (0, room - grid.shape[1])))[:, None]

        @cache
        def index(heads: int, device: torch.device) -> Tensor:
            return torch.from_numpy(slots * heads + np.arange(heads)[:, None]).to(device)

        def gathered(x: Tensor) -> Tensor:
            wanted = index(x.shape[1], x.device)
            return x.flatten(0, 1).index_select(0, wanted.flatten()).view(*wanted.shape, -1)

        self.kv = {module: [gathered(key).float(), gathered(value)] for module, (key, value) in source.items()}

    def _write(self, source: dict[Any, list[Tensor]], *places: np.ndarray) -> None:
        device = next(iter(self.kv.values()))[0].device
        slots, rows, columns = (torch.from_numpy(place).to(device) for place in places)
        for module, pair in self.kv.items():
            for target, x in zip(pair, source[module], strict=True):
                target[rows, :, columns] = x.index_select(0, slots).to(target.dtype)
