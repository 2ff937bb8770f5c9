"""Stand-ins for the original's `utils.py`. They draw their seeds from `np.random`, as it does."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.histories import Histories, offsets_of
from ..errors import InputError
from ..ops.choice import choose
from ..spec.config import Objective, SASRecConfig
from ..spec.packed import Packed, Ragged
from .grid import id_array

UserItems = Mapping[int, Sequence[int]]

_NEGATIVES = 100
_CUTOFF = 10
_CELLS_A_BATCH = 1 << 17


def data_partition(name: str) -> list[Any]:
    """Reads `data/NAME.txt` (or `.txt.gz`): lines of "user item", oldest first, both numbered from 1.

    Returns [train, valid, test, user_num, item_num]. A user with under 4 events only trains.
    """
    users, items = _read_pairs(Path("data", f"{name}.txt")).T
    order = np.argsort(users, kind="stable")
    names, firsts, counts = np.unique(users, return_index=True, return_counts=True)
    events, offsets = items[order].tolist(), offsets_of(counts).tolist()
    train, valid, test = {}, {}, {}
    for index in np.argsort(firsts).tolist():
        user, history = int(names[index]), events[offsets[index] : offsets[index + 1]]
        cut = len(history) - 2 * (len(history) >= 4)
        train[user], valid[user], test[user] = history[:cut], history[cut : cut + 1], history[cut + 1 :]
    return [train, valid, test, int(users.max()), int(items.max())]


def build_index(name: str) -> tuple[list[list[int]], list[list[int]]]:
    """Each user's items and each item's users, in the file's order. Both lists are indexed by id."""
    users, items = _read_pairs(Path("data", f"{name}.txt")).T
    return _grouped(users, items), _grouped(items, users)


class WarpSampler:
    """Endless batches, from shuffled passes over the users with two or more items.

    A batch takes less time to make than to fetch from another process, so `n_workers` starts none.
    """

    def __init__(
        self,
        train: UserItems,
        user_num: int,
        item_num: int,
        batch_size: int = 64,
        maxlen: int = 10,
        n_workers: int = 1,
    ) -> None:
        if batch_size < 1 or maxlen < 1:
            raise InputError(f"batch_size and maxlen must be at least 1, not {batch_size} and {maxlen}")
        users = [user for user in train if len(train[user]) > 1]
        if not users:
            raise InputError("no user has two training items, so there is no next item to learn")
        self._users = np.array(users)
        self._histories = _checked([train[user] for user in users], item_num)
        self._unseen = _Unseen(self._histories, item_num)
        self._batch_size, self._maxlen = batch_size, maxlen
        self._waiting = np.empty(0, np.int64)

    def next_batch(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """users [B], and left-padded inputs, next items and unseen negatives, each int32 [B, maxlen]."""
        while len(self._waiting) < self._batch_size:
            self._waiting = np.concatenate([self._waiting, self._unseen.random.permutation(len(self._users))])
        rows, self._waiting = self._waiting[: self._batch_size], self._waiting[self._batch_size :]
        window = _left_padded(self._histories, rows, self._maxlen + 1)
        inputs = window[:, :-1].copy()
        real = inputs != 0
        negatives = np.zeros_like(inputs)
        negatives[real] = self._unseen.draw(rows, real.sum(1))
        return self._users[rows], inputs, window[:, 1:] * real, negatives

    def close(self) -> None:
        """There is nothing to stop."""


def evaluate(model: Any, dataset: Sequence[Any], args: Any) -> tuple[float, float]:
    """(NDCG@10, HR@10) of each test item among 100 items from outside the user's training history."""
    train, valid, test, _, item_num = dataset
    return _sampled_metrics(model, train, valid, test, item_num, args.maxlen)


def evaluate_valid(model: Any, dataset: Sequence[Any], args: Any) -> tuple[float, float]:
    """As `evaluate`, for the validation items."""
    train, valid, _, _, item_num = dataset
    return _sampled_metrics(model, train, {}, valid, item_num, args.maxlen)


class _Unseen:
    """Draws items from outside each user's history; 0 where the user has seen them all."""

    def __init__(self, histories: Histories, item_num: int) -> None:
        distinct = histories.distinct()
        self.seen = Ragged.from_offsets(distinct.items, distinct.offsets)
        self.config, self.objective = SASRecConfig(item_num), Objective()
        self.random = np.random.default_rng(np.random.randint(2**31 - 1))

    def draw(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`counts[i]` items for user `rows[i]`, end to end."""
        offsets = offsets_of(counts).astype(np.int32)
        draws = torch.arange(int(offsets[-1]), dtype=torch.int32)
        packed = Packed(draws, draws, draws, torch.from_numpy(offsets), int(counts.max()))
        key, seen = torch.from_numpy(self.random.integers(2**62, size=1)), self.seen.take(torch.tensor(rows))
        backend = choose("auto", torch.empty(0, dtype=torch.float32))
        return backend.negatives(packed, self.config, self.objective, key, seen=seen).numpy().ravel()


@torch.no_grad()
def _sampled_metrics(
    model: Any, train: UserItems, later: UserItems, targets: UserItems, item_num: int, maxlen: int
) -> tuple[float, float]:
    users = [user for user in train if len(train[user]) and len(targets.get(user, ()))]
    if not users:
        raise InputError("no user has a held-out item: a user needs 4 events to have one")
    inputs = _checked([[*train[user][-maxlen:], *later.get(user, ())[:1]] for user in users], item_num)
    wanted = id_array([targets[user][0] for user in users], item_num)
    unseen = _Unseen(_checked([[*train[user], targets[user][0]] for user in users], item_num), item_num)
    ranks = []
    for rows in np.array_split(
        np.arange(len(users)), min(len(users), len(users) * maxlen // _CELLS_A_BATCH + 1)
    ):
        negatives = unseen.draw(rows, np.full(len(rows), _NEGATIVES)).reshape(len(rows), _NEGATIVES)
        candidates = np.column_stack([wanted[rows], negatives]).astype(np.int64)
        names = np.array([users[row] for row in rows.tolist()])
        scores = model.predict(names, _left_padded(inputs, rows, maxlen), candidates)
        # Not "at least as high", so that a NaN counts against the target as a tie does.
        ahead = ~(scores[:, 1:] < scores[:, :1]).cpu().numpy()
        ranks.append((ahead & (negatives != 0)).sum(1))
    rank = np.concatenate(ranks)
    hit = rank < _CUTOFF
    return float((hit / np.log2(rank + 2)).mean()), float(hit.mean())


def _grouped(keys: np.ndarray, values: np.ndarray) -> list[list[int]]:
    # NumPy sorts 16-bit keys by radix, in a fifth of the time.
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
    return Histories(values[order], offsets_of(np.bincount(keys))).tolist()


def _checked(lists: Sequence[Sequence[int]], item_num: int) -> Histories:
    histories = Histories.from_lists(lists)
    histories.check(item_num)
    return histories


def _left_padded(histories: Histories, rows: np.ndarray, width: int) -> np.ndarray:
    places = histories.offsets[rows + 1, None] + np.arange(-width, 0)
    return histories.items.take(places, mode="clip") * (places >= histories.offsets[rows, None])


def _read_pairs(path: Path) -> np.ndarray:
    found = next((file for file in (path, Path(f"{path}.gz")) if file.is_file()), None)
    if found is None:
        raise InputError(f"{path} does not exist (looked from {Path.cwd()})")
    advice = "each line must be a user and an item, as whole numbers from 1"
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # an empty file is refused below
            pairs = np.loadtxt(found, np.int64, ndmin=2, comments=None, encoding="utf-8-sig")
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"cannot read {found}: {str(error).split('; use')[0]}; {advice}") from error
    if not pairs.size or pairs.shape[1] != 2:
        problem = f"has {pairs.shape[1]} columns" if pairs.size else "is empty"
        raise InputError(f"{found} {problem}: {advice}")
    if pairs.min() < 1:
        raise InputError(f"event {pairs.min(1).argmin() + 1} of {found} has the id {pairs.min()}: {advice}")
    return pairs
