import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sasrec_fast import Batch, InputError, Packed, SASRecConfig
from sasrec_fast.spec.config import PADDINGS, POSITION_ORDERS
from sasrec_fast.spec.packed import Ragged, as_ids, pack, pack_padded, unpack_padded

histories = st.lists(st.lists(st.integers(1, 9), max_size=7), max_size=5)
configs = st.builds(
    SASRecConfig,
    st.just(9),
    max_len=st.integers(1, 6),
    padding=st.sampled_from(PADDINGS),
    position_order=st.sampled_from(POSITION_ORDERS),
)


def left_padded(rows, width):
    return torch.tensor([([0] * width + row)[-width:] for row in rows], dtype=torch.int64).view(-1, width)


@given(histories, configs, st.integers(0, 99))
def test_pack_token_by_token(rows, config, first_row):
    limit, expected, offsets = config.max_len, [], [0]
    for number, row in enumerate(rows, first_row):
        row = row[-limit:]
        m = len(row)
        tokens = [(0, 0, math.log(limit - m))] if config.padding != "masked" and m < limit else []
        for t, item in enumerate(row):
            position = {"end": limit - m + t, "start": t, "reversed": m - 1 - t}[config.position_order]
            tokens.append((item, position + (config.padding == "constant"), 0))
        expected += [(*token, number * limit + index) for index, token in enumerate(tokens)]
        offsets.append(len(expected))
    packed = pack(Ragged.from_lists(rows), config, first_row)
    key_bias = torch.zeros(len(expected)) if config.padding == "masked" else packed.key_bias
    found = torch.stack([packed.items, packed.positions, key_bias, packed.row_ids], 1)
    torch.testing.assert_close(found, torch.tensor(expected).float().view(-1, 4))
    assert (packed.offsets.tolist(), packed.longest) == (offsets, max(np.diff(offsets), default=0))


@given(histories, configs)
def test_padded_and_listed_histories_pack_alike(rows, config):
    padded = left_padded(rows, config.max_len)
    torch.testing.assert_close(Packed.from_padded(padded, config), Packed.from_histories(rows, config))


@given(st.lists(st.lists(st.integers(0, 3), max_size=6), max_size=5), configs)
def test_unpacking_puts_every_token_back(rows, config):
    padded = left_padded(rows, config.max_len)
    packed, cells = pack_padded(padded, config)
    assert torch.equal(
        unpack_padded(packed.items[:, None].long(), cells, padded.shape, config)[..., 0], padded
    )


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_padded_batch_keeps_targets_beside_their_inputs(padding):
    inputs = np.array([[0, 0, 1], [2, 3, 4]])
    batch = Batch.from_padded(
        inputs, inputs + 1, np.stack([inputs + 2, inputs + 3], 2), SASRecConfig(9, padding=padding)
    )
    real = batch.packed.items != 0
    assert batch.targets[real].tolist() == [2, 3, 4, 5] and not batch.targets[~real].any()
    assert batch.negatives[real].tolist() == [[3, 4], [4, 5], [5, 6], [6, 7]]
    assert batch.target_count == 4


@pytest.mark.parametrize(
    "ids",
    [[1, 2], np.array([2, 1], np.uint8)[::-1], np.array([1, 2], ">i4"), torch.tensor([1, 9, 2]).short()[::2]],
)
def test_ids_of_any_integer_type_and_stride(ids):
    assert as_ids(ids, 9).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("padded", "message"),
    [
        ([[1, 10]], "id 10 is out of range"),
        ([[-1, 1]], "id -1 is out of range"),
        (np.array([[2**64 - 1]], np.uint64), "out of range"),
        ([[1.0, 2.0]], "must be integers"),
        (torch.tensor([[True]]), "must be integers"),
        ([["a"]], "must be integers"),
        ([[1], [1, 2]], "differ in length"),
        ([1, 2], "has shape"),
        ([[1] * 4], "max_len is 3"),
    ],
)
def test_bad_padded_batches(padded, message):
    with pytest.raises(InputError, match=message):
        Packed.from_padded(padded, SASRecConfig(9, max_len=3))


def test_a_history_cannot_hold_padding():
    with pytest.raises(InputError, match="id 0 is out of range"):
        Packed.from_histories([[1, 0]], SASRecConfig(9))
