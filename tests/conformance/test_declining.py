"""A back end computes what a config says, or declines it."""

import warnings
from dataclasses import dataclass

import pytest
import torch

from sasrec_fast import Objective, SASRec, SASRecConfig
from sasrec_fast.errors import BackendError
from sasrec_fast.ops import choice
from sasrec_fast.ops.backend import FallbackWarning
from sasrec_fast.spec.config import LOSSES, AdamSettings

from .cases import TORCH_ONLY, VARIANTS, config_of, small


@small
def test_kernels_decline_exactly_the_variants_that_they_are_not_held_to(subject):
    declined = {name for name in VARIANTS | TORCH_ONLY if subject.backend.declined(config_of(name))}
    assert declined == TORCH_ONLY.keys()
    assert subject.backend.declined(AdamSettings(lazy=True), *map(Objective, LOSSES)) is None


@small
def test_a_field_that_a_back_end_has_never_heard_of_is_declined_while_it_is_on(subject):
    @dataclass(frozen=True)
    class Gated(SASRecConfig):
        gated: bool = True

    assert subject.backend.declined(Gated(9)) == "gated=True"
    assert subject.backend.declined(Gated(9, gated=False)) is None


def test_auto_warns_once_and_a_name_raises():
    choice._next_after.cache_clear()
    model = SASRec(config_of("rotary"))
    with pytest.warns(FallbackWarning, match="positions='rotary'"):
        assert model.backend.name == "torch"
    with warnings.catch_warnings(action="error"):
        model([[1, 2]])
    with pytest.raises(BackendError, match="positions='rotary'"):
        SASRec(config_of("rotary"), backend="cpu")([[1, 2]])


def test_rotary_states_depend_on_distances_alone():
    def states(**changes):
        torch.manual_seed(0)
        return SASRec(config_of("rotary", **changes), "torch").double().eval()([[4, 9, 2, 7]])

    torch.testing.assert_close(states(position_order="start"), states(position_order="end"))
    assert not torch.allclose(states(), states(positions="none"), atol=1e-3)
