"""The tuner. Races are decided by a table, as there is no card to time."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from sasrec_fast import Objective, SASRecConfig
from sasrec_fast.kernels.gpu import launch
from sasrec_fast.kernels.gpu.fusion import Launch, compile_together
from sasrec_fast.kernels.gpu.tiles import OFFERS, Tile
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton import backend, probes, tuning
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.samples import Samples
from sasrec_fast.spec.config import AdamSettings

from .stand_in_driver import SHARED_MEMORY, standing_in

CPU = torch.device("cpu")
TILES = {
    "a": [Tile(rows, 64, 16) for rows in (32, 64, 128)],
    "b": [Tile(32, 64, depth) for depth in (16, 32)],
}


@pytest.fixture(autouse=True)
def first_use(monkeypatch, tmp_path):
    """A new process, with no notes. Compiled kernels stay where they are."""
    monkeypatch.setattr(tuning, "FIRST_USE", tuning.Budget(1e9))
    monkeypatch.setattr(tuning, "_ranking_choices", {})
    manager = tuning.get_cache_manager

    def in_own_folder(key):
        with mock.patch.object(
            triton.runtime.cache, "knobs", mock.Mock(cache=mock.Mock(dir=str(tmp_path), manager_class=None))
        ):
            return manager(key)

    monkeypatch.setattr(tuning, "get_cache_manager", mock.Mock(side_effect=in_own_folder))
    backend._sound_tiles.cache_clear()
    yield
    backend._sound_tiles.cache_clear()


class Card:
    """Work that gives its own time: 10, less each chosen tile's gain."""

    def __init__(self, monkeypatch, gains, wrong=(), fatal=()):
        self.gains, self.wrong, self.fatal, self.checked = gains, wrong, fatal, []
        monkeypatch.setattr(tuning, "best_seconds", lambda works, device: [work() for work in works])

    def check(self, choice):
        self.checked.append(dict(choice))
        if choice.items() & set(self.fatal):
            raise SystemExit
        if choice.items() & set(self.wrong):
            return None
        return lambda: 10 - sum(self.gains.get(place, 0) for place in choice.items())

    def tuned(self, problem=()):
        self.checked.clear()
        return tuning.tuned(CPU, problem, TILES, self.check)


def notes_file(tmp_path):
    (path,) = tmp_path.glob("*/*.json")
    return path


@pytest.mark.usefixtures("compiler")
class TestChoice:
    def test_the_fastest_tiles_that_pass_win_and_are_only_checked_next_time(self, monkeypatch):
        card = Card(monkeypatch, {("a", 1): 1, ("a", 2): 2, ("b", 1): 5}, wrong=[("b", 1)])
        assert card.tuned() == {"a": 2} and len(card.checked) == 4
        assert card.tuned() == {"a": 2} and card.checked == [{"a": 2}]

    def test_a_gain_within_noise_keeps_the_default(self, monkeypatch):
        card = Card(monkeypatch, {("a", 1): 0.05})
        assert card.tuned() == {} == card.tuned() and not card.checked

    @pytest.mark.parametrize("changed", ["card", "triton", "problem"])
    def test_notes_are_for_one_card_one_triton_and_one_problem(self, monkeypatch, changed):
        assert Card(monkeypatch, {("a", 1): 1}).tuned() == {"a": 1}
        if changed == "card":
            monkeypatch.setattr(tuning, "card_of", lambda device: "another")
        elif changed == "triton":
            monkeypatch.setattr(triton, "__version__", "99.0")
        assert Card(monkeypatch, {("b", 1): 1}).tuned((1,) if changed == "problem" else ()) == {"b": 1}

    def test_a_winner_that_no_longer_passes_is_dropped(self, monkeypatch):
        Card(monkeypatch, {("a", 1): 1}).tuned()
        assert Card(monkeypatch, {("a", 1): 1}, wrong=[("a", 1)]).tuned() == {}

    def test_a_tile_that_ends_the_process_is_not_tried_again(self, monkeypatch):
        card = Card(monkeypatch, {("a", 2): 1}, fatal=[("a", 1)])
        with pytest.raises(SystemExit):
            card.tuned()
        assert card.tuned() == {"a": 2}

    def test_a_spoilt_card_costs_no_other_tile_its_race(self, monkeypatch):
        card = Card(monkeypatch, {("a", 2): 1}, wrong=[("a", 1)])

        def synchronize(device):
            if {"a": 1} in card.checked:
                raise RuntimeError("an illegal memory access")

        monkeypatch.setattr(torch.cpu, "synchronize", synchronize)
        with pytest.raises(RuntimeError, match="Run again"):
            card.tuned()
        assert card.tuned() == {"a": 2}

    def test_a_winner_that_spoils_the_card_does_so_once(self, monkeypatch):
        card = Card(monkeypatch, {("a", 1): 1})
        assert card.tuned() == {"a": 1}
        with (
            mock.patch.object(torch.cpu, "synchronize", side_effect=RuntimeError("an illegal memory access")),
            pytest.raises(RuntimeError, match="Run again"),
        ):
            card.tuned()
        assert card.tuned() == {} and not card.checked

    def test_an_interrupted_race_is_run_again(self, monkeypatch):
        card = Card(monkeypatch, {("a", 1): 1})
        with (
            mock.patch.object(tuning, "best_seconds", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            card.tuned()
        assert card.tuned() == {"a": 1}

    def test_an_interrupted_compile_spoils_no_later_one(self):
        with (
            mock.patch.object(triton.AsyncCompileMode, "__exit__", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            compile_together([])
        compile_together([])

    def test_first_use_keeps_to_its_budget_and_later_runs_go_on(self, monkeypatch):
        card, clock = Card(monkeypatch, {("a", 2): 1}), mock.Mock()
        check, ends = card.check, []
        monkeypatch.setattr(tuning, "time", clock)
        clock.monotonic = lambda: clock.now

        def compiling(choice):
            clock.now += 12 * (choice != {})
            return check(choice)

        card.check = compiling
        for first_check in (21, 15, 1):
            monkeypatch.setattr(tuning, "FIRST_USE", tuning.Budget(40))
            clock.now = 0
            with tuning.FIRST_USE.spending():
                clock.now += first_check
            ends.append((card.tuned(), clock.now))
        assert ends == [({}, 21), ({}, 27), ({"a": 2}, 25)]

    @pytest.mark.parametrize(
        "text",
        [
            b"",
            b'{"tiles": {"a',
            b"\xff\x00",
            b"[]",
            b'{"tiles": 7}',
            b'{"tiles": {"a 1x1": "chosen"}}',
            b"[" * 10**5,
        ],
        ids=range(7),
    )
    def test_damaged_notes_are_made_anew(self, monkeypatch, tmp_path, text):
        card = Card(monkeypatch, {("a", 1): 1})
        card.tuned()
        notes_file(tmp_path).write_bytes(text)
        assert card.tuned() == {"a": 1}
        assert json.loads(notes_file(tmp_path).read_text())["tiles"][f"a {TILES['a'][1].name}"] == "chosen"

    def test_a_cache_that_cannot_be_written_only_costs_the_notes(self, monkeypatch):
        tuning.get_cache_manager.side_effect = PermissionError
        assert Card(monkeypatch, {("a", 1): 1}).tuned() == {"a": 1}

    def test_writers_at_one_time_leave_whole_notes(self, monkeypatch):
        manager = tuning.get_cache_manager(tuning.Notes(CPU, ()).key)
        monkeypatch.setattr(tuning, "get_cache_manager", lambda key: manager)

        def write_and_read(writer):
            notes = tuning.Notes(CPU, ())
            notes.outcomes = dict.fromkeys(map(str, range(500)), str(writer))
            notes.save()
            return tuning.Notes(CPU, ()).outcomes

        with ThreadPoolExecutor(8) as pool:
            for outcomes in pool.map(write_and_read, range(40)):
                assert len(outcomes) == 500 and len(set(outcomes.values())) == 1

    def test_racers_take_turns_and_keep_their_best_times(self, monkeypatch):
        clock, costs = mock.Mock(now=0.0), iter([9, 5, 0.002, 0.003])
        clock.perf_counter = lambda: clock.now
        monkeypatch.setattr(tuning, "time", clock)
        works = [lambda: setattr(clock, "now", clock.now + next(costs))] * 2
        assert tuning.best_seconds(works, CPU) == pytest.approx([0.002, 0.003])


@pytest.mark.usefixtures("compiler")
def test_on_a_stand_in_card_the_largest_tile_that_fits_wins(monkeypatch, tmp_path):
    """Real compiles through the real launch path. Nothing runs, so any answer passes."""
    monkeypatch.setitem(SHARED_MEMORY, "sm_89", 30_000)
    monkeypatch.setattr(tuning, "LEAST_SCORES", 1)
    monkeypatch.setattr(probes, "worst_error", lambda *_: 0.0)
    monkeypatch.setattr(backend.TritonBackend, "_trusts", lambda *_: True)
    if hasattr(limit := getattr(triton.compiler.compiler, "max_shared_mem", None), "cache_clear"):
        monkeypatch.setattr(triton.compiler.compiler, "max_shared_mem", limit.__wrapped__)

    def rows_of(work):
        work()
        return started[-1].arguments[-1].rows

    monkeypatch.setattr(tuning, "best_seconds", lambda works, device: [1 / rows_of(work) for work in works])
    inputs = torch.ones(9, 64).half(), torch.ones(50, 64).half(), torch.ones(9, dtype=torch.int32)
    with standing_in("sm_89") as started:
        assert rows_of(lambda: TritonBackend(checks=True).rank(*inputs)) == 64
        assert rows_of(lambda: TritonBackend(checks=True, tiles={}).rank(*inputs)) == 32
    assert list(json.loads(notes_file(tmp_path).read_text())["tiles"].values()) == ["chosen", "failed"]


@pytest.mark.usefixtures("interpreter")
@pytest.mark.parametrize(
    "wrong_from", [0, pytest.param(9, marks=pytest.mark.slow)], ids=["always", "on real batches"]
)
def test_a_step_takes_the_tiles_that_win_but_never_a_wrong_one(monkeypatch, tmp_path, wrong_from):
    monkeypatch.setattr(probes, "LENGTHS", (2, 1))
    monkeypatch.setattr(probes, "ITEMS", 9)
    monkeypatch.setattr(tuning, "LEAST_TOKENS", 1)
    monkeypatch.setattr(tuning, "best_seconds", lambda works, device: [2.0, (works[1](), 1.0)[1]])
    few = {kind: tiles["half"][: 3 if kind == "linear" else 1] for kind, tiles in OFFERS.items()}
    monkeypatch.setattr(launch, "offers_for", lambda kind, *_: few[kind])
    start = Launch.start

    def miscompiled(launch):
        wrong = (
            any(each is few["linear"][2] for each in launch.arguments) and launch.arguments[2] >= wrong_from
        )
        if not (wrong and "pack" in launch.kernel.fn.__name__):
            start(launch)

    monkeypatch.setattr(Launch, "start", miscompiled)
    config = SASRecConfig(20, 6, blocks=0, max_len=6)
    settings = StepSettings(objective=Objective(sharing="batch"), adam=AdamSettings(eps=1e-3))

    def trained(backend):
        samples = Samples(torch.float32, torch.float32, 6, 1, (5, 6), 20)
        weights, plan = samples.weights(config), samples.plan(2)
        stepper = backend.stepper(weights, config, settings, plan.windows.values)
        return (stepper.run(plan), weights), stepper.bucket.space.tiles

    found, tiles = trained(TritonBackend(checks=True))
    assert tiles == {"linear": 1}
    assert list(json.loads(notes_file(tmp_path).read_text())["tiles"].values()) == ["chosen", "failed"]
    torch.testing.assert_close(found, trained(TritonBackend())[0])
