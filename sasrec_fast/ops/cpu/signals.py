"""Evidence and bonuses on the CPU, in numpy arrays, which one history can afford and tensors it cannot."""

from typing import Any

import numpy as np

from ...kernels.cpu.arrays import floats, ids
from ...kernels.cpu.loader import native
from ..definition.signals import OWN_DECAYS, RECENT_DECAYS, RECENT_EVENTS, Mixer, Tables
from .arguments import threads

_DECAYS = np.array([*OWN_DECAYS, *RECENT_DECAYS], np.float32)


def table_arrays(tables: Tables) -> tuple[Any, ...]:
    followers = tables.offsets.numpy(), ids(tables.followers), floats(tables.strengths)
    return *followers, floats(tables.traits), _DECAYS, RECENT_EVENTS


class Bonuses:
    def __init__(self, tables: Tables, mixer: Mixer) -> None:
        self.most, self.rows = tables.most, len(tables.traits)
        self.arrays = table_arrays(tables), floats(mixer.direct), floats(mixer.hidden), floats(mixer.out)

    def room(self, lengths: Any) -> Any:
        """The most items with evidence that histories of these lengths can have."""
        return np.minimum(lengths + np.minimum(lengths, RECENT_EVENTS) * self.most, self.rows)

    def __call__(self, histories: tuple[Any, ...], offsets: np.ndarray, threads: int) -> tuple[Any, Any]:
        """Ragged items, and their bonuses. `offsets` are the running sums of `room`, from 0."""
        items, values = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
        ends = np.empty(len(offsets) - 1, np.int64)
        native().bonuses(histories, *self.arrays, offsets, ends, items, values, threads)
        return (items, offsets[:-1], ends), values


def followers(*block: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How many each item keeps, and from its offset in `room`, those followers and their three sums."""
    lengths, items = np.empty(len(room) - 1, np.int32), np.empty(room[-1], np.int32)
    sums = np.empty((room[-1], 3), np.float32)
    native().followers(*block, room, lengths, items, sums, threads())
    return lengths, items, sums
