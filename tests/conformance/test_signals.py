"""Evidence and bonuses, on every back end, against the definition and against sums written out by hand."""

import math

import numpy as np
import pytest
import torch

from sasrec_fast.data import Histories
from sasrec_fast.ops.cpu.backend import CpuBackend
from sasrec_fast.ops.definition import signals
from sasrec_fast.ops.definition.ranking import Extras
from sasrec_fast.signals.counts import Counts
from sasrec_fast.signals.rules import RULES
from sasrec_fast.spec.packed import Ragged

from .harness import DEFINITION, threads

SIZES = [(1, [3]), (7, []), (17, [0, 1, 40]), (300, [2000, 0, 19, 20, 21]), (50, list(range(150)))]


def inputs(items, lengths):
    random = np.random.default_rng(items)
    log = Histories.from_lists(random.integers(1, items + 1, random.integers(30)) for _ in range(60))
    histories = Ragged.from_lists([random.integers(1, items + 1, length).tolist() for length in lengths])
    return histories, Counts.of(log, items).tables(torch.device("cpu"))


def deep_mixer():
    return signals.Mixer(torch.randn(6), torch.randn(16), torch.randn(25, 16), torch.randn(17))


def dense(items, bonuses, rows):
    table = torch.zeros(items.size, rows, dtype=bonuses.dtype)
    Extras(table.new_zeros(rows), items.to("cpu"), bonuses.cpu()).add_to(table)
    return table


def in_float64(tables):
    return tables._replace(strengths=tables.strengths.double(), traits=tables.traits.double())


def assert_as_near(found, rounded, exact):
    """The tolerance comes from the definition's own rounding."""
    assert found.shape == exact.shape
    if exact.numel():
        allowed = 4 * (rounded - exact).abs().max() + torch.finfo().eps * (1 + exact.abs().max())
        assert (found.cpu() - exact).abs().max() <= allowed


@pytest.mark.parametrize(("items", "lengths"), SIZES)
def test_evidence(subject, items, lengths):
    histories, tables = inputs(items, lengths)
    candidates = torch.randint(items + 1, (len(lengths), 37), dtype=torch.int32)
    with threads(2):
        found = subject.backend.evidence(*subject.place((histories, tables, candidates)))
    expected = (
        DEFINITION.backend.evidence(histories, each, candidates) for each in (tables, in_float64(tables))
    )
    for parts in zip(found, *expected, strict=True):
        assert_as_near(*parts)


@pytest.mark.parametrize(("items", "lengths"), SIZES)
@pytest.mark.parametrize("deep", [True, False])
def test_bonuses(subject, items, lengths, deep):
    histories, tables = inputs(items, lengths)
    mixer = deep_mixer() if deep else RULES["transitions"][0]
    found = subject.backend.bonuses(*subject.place((histories, tables, mixer)))
    rounded = DEFINITION.backend.bonuses(histories, tables, mixer)
    exact = DEFINITION.backend.bonuses(
        histories, in_float64(tables), signals.Mixer(*(w.double() for w in mixer))
    )
    assert found[0].lengths.tolist() == exact[0].lengths.tolist()
    assert_as_near(*(dense(*each, items + 1) for each in (found, rounded, exact)))


def test_the_definition_sums_as_written():
    histories, tables = inputs(40, [45])
    history, expected = histories.values.tolist(), torch.zeros(41, 16)
    for age, item in enumerate(reversed(history)):
        expected[item, :4] += torch.tensor(signals.OWN_DECAYS) ** age
        for entry in range(tables.offsets[item], tables.offsets[item + 1]) if age < 20 else ():
            terms = [decay**age * tables.strengths[entry] for decay in signals.RECENT_DECAYS]
            expected[tables.followers[entry], 4:] += torch.cat(terms)
    found, context = signals.evidence(histories, tables, torch.arange(41)[None])
    torch.testing.assert_close(found[0], (1 + expected) ** 0.25 - 1)
    assert context[0].tolist() == pytest.approx([math.log(46), math.log(1 + len(set(history)))])


@pytest.mark.parametrize("spoiled", ["history", "candidate", "follower", "offset", "mixer", "most"])
def test_native_code_trusts_no_index(subject, spoiled):
    if not isinstance(subject.backend, CpuBackend):
        pytest.skip("only the cpu back end has kernels for these")
    (histories, tables), mixer = inputs(30, [2, 3]), deep_mixer()
    candidates = torch.ones(2, 3, dtype=torch.int32)
    spoilt = {"history": histories.values, "candidate": candidates, "follower": tables.followers}
    (spoilt | {"offset": tables.offsets}).get(spoiled, torch.zeros(1)).fill_(10**6)
    mixer = mixer._replace(hidden=mixer.hidden[:-1]) if spoiled == "mixer" else mixer
    with pytest.raises(ValueError, match="bad input"):
        subject.backend.evidence(histories, tables, candidates)
        subject.backend.bonuses(histories, tables._replace(most=1) if spoiled == "most" else tables, mixer)
