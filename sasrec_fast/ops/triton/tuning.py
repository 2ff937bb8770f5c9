"""Chooses tiles on the user's own card: of those that pass their checks, the fastest.

Each tile on offer races the best choice so far. What is learnt is kept as JSON in Triton's cache, by card,
Triton's version and the problem's shape, and a later run takes up the races that time did not allow.
"""

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

from ...kernels.gpu.tiles import Choice, Tile, arithmetic_of, offers_for
from ..backend import Backend
from .probes import TOLERANCES, StepVariant, Variant, fault_of
from .step import Bucket, capture

# Less work than this is over before a compile could pay for itself.
LEAST_TOKENS = 1024
LEAST_SCORES = 2**27
_MARGIN = 0.99  # a smaller gain may be noise
_ROUNDS, _RACE_SECONDS = 30, 0.2
_FILE = "sasrec-fast-tiles.json"

Work = Callable[[], object]
WithTiles = Callable[[Choice], Backend]


class Budget:
    """The seconds that one process may spend on checks and races, before it starts no further race."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.spent, self.longest = seconds, 0.0, 0.0

    def allows_more(self) -> bool:
        """A compile cannot be stopped, so there must be time for one as long as any so far."""
        return self.spent + self.longest < self.seconds

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            spent = time.monotonic() - start
            self.spent, self.longest = self.spent + spent, max(self.longest, spent)


# The rest of a minute is for the checks of evaluation's kernels, which come after the step's races.
FIRST_USE = Budget(30)
_ranking_choices: dict[Variant, Choice] = {}


class Notes:
    """What became of each tile that was tried: "chosen", "slower" or "failed".

    They are only hints. A tile is named, never described, and a chosen one is checked again in each process.
    """

    def __init__(self, device: torch.device, problem: tuple[Any, ...]) -> None:
        self.about = {"card": card_of(device), "triton": triton.__version__, "problem": repr(problem)}
        self.key = hashlib.sha256(json.dumps(self.about).encode()).hexdigest()
        self.outcomes: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            if path := get_cache_manager(self.key).get_file(_FILE):
                self.outcomes = dict(json.loads(Path(path).read_bytes())["tiles"])

    def save(self) -> None:
        """Triton replaces the file whole, so of several processes the last one's notes stand."""
        with contextlib.suppress(OSError):
            get_cache_manager(self.key).put(
                json.dumps(self.about | {"tiles": self.outcomes}, indent=1), _FILE
            )


def card_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def best_seconds(works: list[Work], device: torch.device) -> list[float]:
    """They take turns, so that a card that is still waking from a long compile favours none."""
    best, start = [math.inf] * len(works), time.perf_counter()
    wait = torch.get_device_module(device).synchronize
    for turn in range(_ROUNDS):
        for index, work in enumerate(works):
            wait(device)
            began = time.perf_counter()
            work()
            wait(device)
            best[index] = min(best[index], time.perf_counter() - began)
        if turn and time.perf_counter() - start > _RACE_SECONDS:
            break
    return best


def _raise_if_spoilt(device: torch.device, choice: Choice) -> None:
    """After an illegal access every call fails, and the remaining tiles must not take the blame."""
    try:
        torch.get_device_module(device).synchronize(device)
    except RuntimeError as error:
        error.add_note(f"This came from trying the tiles {dict(choice)}. Run again: they will be left out.")
        raise


def tuned(
    device: torch.device,
    problem: tuple[Any, ...],
    offers: dict[str, list[Tile]],
    checked: Callable[[Choice], Work | None],
) -> Choice:
    """`checked` gives the work to time with some tiles, or None if they get it wrong."""
    notes = Notes(device, problem)
    # Each kind's likeliest rival comes before any kind's second.
    places = sorted(((kind, n) for kind in offers for n in range(1, len(offers[kind]))), key=lambda p: p[1])
    names = {(kind, index): f"{kind} {offers[kind][index].name}" for kind, index in places}

    def work_for(choice: Choice) -> Work | None:
        try:
            return checked(choice)
        except Exception:  # such as too much shared memory for this card
            return None
        finally:
            _raise_if_spoilt(device, choice)

    def note(choice: Choice, outcome: str) -> None:
        notes.outcomes.update({names[place]: outcome for place in choice.items()})
        notes.save()

    best = dict(place for place in places if notes.outcomes.get(names[place]) == "chosen")
    try:
        with FIRST_USE.spending():
            leader = work_for(best) if best else None
    except RuntimeError:  # they won on a model of this shape, but spoil the card on this one
        note(best, "failed")
        raise
    if best and leader is None:
        note(best, "failed")
        best = {}
    for kind, index in places:
        if names[kind, index] in notes.outcomes or not FIRST_USE.allows_more():
            continue
        with FIRST_USE.spending():
            if (leader := leader or work_for(best)) is None:
                break
            note({kind: index}, "failed")  # beforehand, so that a tile that ends the process does so once
            try:
                if (rival := work_for(best | {kind: index})) is None:
                    continue
                leading, own = best_seconds([leader, rival], device)
            except KeyboardInterrupt:  # which is no fault of the tile's
                del notes.outcomes[names[kind, index]]
                notes.save()
                raise
            if own < _MARGIN * leading:
                note({kind: best[kind]} if kind in best else {}, "slower")
                best[kind], leader = index, rival
            note({kind: index}, "chosen" if leader is rival else "slower")
    return best


def tuned_step(variant: StepVariant, with_tiles: WithTiles, bucket: Bucket) -> Choice:
    """Tiles must pass the first-use check, and give the defaults' loss and gradient norm on a real batch."""
    space, config, objective = bucket.space, bucket.config, bucket.objective
    if space.tokens < LEAST_TOKENS:
        return {}
    expected = bucket.dry_run(bucket.launch, 1)
    if not expected.isfinite().all():  # every tile would be blamed
        return {}

    def checked(choice: Choice) -> Work | None:
        if choice and fault_of(variant, with_tiles(choice)):
            return None
        bucket.use(choice)
        launch = bucket.launch
        if not torch.allclose(
            bucket.dry_run(launch, 1), expected, rtol=TOLERANCES[variant.precision], atol=0
        ):
            return None
        replay = capture(launch, space.device)
        # Halted, so it changes no weight. A graph does not keep its launches' tensors alive; `launch` does.
        return lambda: (bucket.progress.cursor.zero_(), replay(), launch)

    # The processes of a team update outside the step, and must all round alike there.
    offers = {kind: tiles for kind, tiles in space.offered.items() if bucket.updates or kind != "muon"}
    scored = config.items if objective.loss == "softmax" else objective.negatives
    sizes = [size.bit_length() for size in (space.tokens, min(config.max_len, config.span), scored)]
    problem = (variant.precision, config.dim, config.heads, config.hidden_dim, objective.sharing, *sizes)
    return tuned(space.device, problem, offers, checked)


def tuned_ranking(
    variant: Variant, with_tiles: WithTiles, scores: int, call: Callable[[Choice], object]
) -> Choice:
    """`call` ranks the user's own tensors, which have so many `scores`."""
    if scores < LEAST_SCORES:
        return {}

    def checked(choice: Choice) -> Work | None:
        if choice and fault_of(variant, with_tiles(choice)):
            return None
        call(choice)
        return lambda: call(choice)

    if variant not in _ranking_choices:
        arithmetic = arithmetic_of(variant.dtype, False, variant.device)
        offers = {"ranking": offers_for("ranking", arithmetic, aligned=not variant.dim % 16)}
        problem = (variant.op, variant.dtype, variant.learned, variant.dim, variant.size)
        _ranking_choices[variant] = tuned(variant.device, problem, offers, checked)
    return _ranking_choices[variant]
