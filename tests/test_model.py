"""`SASRec` as a torch module. Its numbers are held by tests/conformance."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from sasrec_fast import Batch, InputError, Objective, Packed, ReferenceSASRec, SASRec, SASRecConfig
from sasrec_fast.errors import BackendError
from sasrec_fast.ops.native import IMPLEMENTED
from sasrec_fast.ops.step import Plan, StepSettings
from sasrec_fast.spec import config as choices
from sasrec_fast.spec.config import AdamSettings
from sasrec_fast.spec.packed import Ragged

CONFIG = SASRecConfig(9, dim=8, heads=2, max_len=5)
PADDED = torch.tensor([[0, 0, 1, 2, 3], [0, 0, 0, 0, 0], [4, 5, 6, 7, 8]])
BACKENDS = pytest.mark.parametrize("backend", ["torch", "cpu"])

SWITCHES = (
    "output_projection",
    "scale_embedding",
    "embedding_norm",
    "final_norm",
    "tied_output",
    "residuals",
)
configs = st.builds(
    SASRecConfig,
    st.just(9),
    dim=st.sampled_from([6, 12]),
    heads=st.integers(1, 3),
    blocks=st.integers(0, 2),
    max_len=st.integers(4, 6),
    wiring=st.sampled_from(choices.WIRINGS),
    ffn_dim=st.none() | st.integers(1, 20),
    activation=st.sampled_from(choices.ACTIVATIONS),
    positions=st.sampled_from(IMPLEMENTED["positions"]),
    position_order=st.sampled_from(choices.POSITION_ORDERS),
    padding=st.sampled_from(choices.PADDINGS),
    scores=st.sampled_from(choices.SCORES),
    eps=st.just(0.01),
    **dict.fromkeys(SWITCHES, st.booleans()),
)


@given(configs, st.lists(st.lists(st.integers(0, 9), min_size=4, max_size=4), min_size=1, max_size=3))
def test_any_mix_of_switches_is_the_reference(config, padded):
    torch.manual_seed(0)
    reference = ReferenceSASRec(config).eval()
    for parameter in reference.parameters():
        parameter.data.normal_(0, 0.3)
    for backend in ("torch", "cpu"):
        model = SASRec(config, backend=backend).eval()
        model.load_state_dict(reference.state_dict())
        assert_close(model(padded), reference(padded))
        assert_close(model.user_vectors(padded), reference.user_vectors(padded))


@given(configs)
def test_any_mix_of_switches_trains_alike_on_both_back_ends(config):
    users = Ragged.from_lists([[1, 2, 3, 4], [5, 6], [7, 8, 9]])
    settings = StepSettings(objective=Objective(), adam=AdamSettings(eps=0.01))
    losses = []
    for backend in ("torch", "cpu"):
        torch.manual_seed(0)
        model = SASRec(config, backend=backend)
        stepper = model.backend.stepper(model.weights(), config, settings, users.values)
        losses.append(torch.tensor(stepper.run(Plan(users, users, 2, 0, [1e-3] * 2))))
    assert_close(*losses)


@BACKENDS
def test_padded_and_packed_input_agree(backend):
    model = SASRec(CONFIG, backend=backend).eval()
    assert_close(model(PADDED)[PADDED != 0], model(Packed.from_padded(PADDED, CONFIG)))
    assert not model(PADDED)[PADDED == 0].any()


@BACKENDS
@pytest.mark.parametrize("padding", choices.PADDINGS)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (0, 0)])
def test_empty_batches(backend, padding, shape):
    model = SASRec(SASRecConfig(9, dim=8, max_len=5, padding=padding), backend=backend)
    nothing = torch.zeros(shape, dtype=torch.int64)
    assert model(nothing).shape == (*shape, 8)
    assert model.user_vectors(nothing).shape == (shape[0], 8)


@BACKENDS
def test_dropout_is_on_in_training_alone_and_follows_torchs_seed(backend):
    model = SASRec(CONFIG, backend=backend)
    torch.manual_seed(0)
    first, second = model(PADDED), model(PADDED)
    torch.manual_seed(0)
    assert torch.equal(model(PADDED), first) and not torch.equal(first, second)
    assert torch.equal(model.user_vectors(PADDED), model.user_vectors(PADDED))
    assert torch.equal(model.eval()(PADDED), model(PADDED))


@BACKENDS
def test_any_optimizer_and_frozen_parameters(backend):
    torch.manual_seed(0)
    model = SASRec(CONFIG, backend=backend).eval()
    model.items.requires_grad_(False)
    batch = Batch.from_padded(PADDED, PADDED + 1, None, CONFIG)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(model.loss(batch, Objective("softmax")))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert model.items.weight.grad is None


@BACKENDS
def test_two_losses_before_backward_keep_their_own_gradients(backend):
    """A back end reuses its buffers from step to step; autograd must not see that."""
    model = SASRec(CONFIG, backend=backend).eval()
    batches = [Batch.from_padded(ids, ids + 1, ids.flip(1), CONFIG) for ids in (PADDED, PADDED[2:])]
    parameters = list(model.parameters())
    apart = [torch.autograd.grad(model.loss(batch), parameters) for batch in batches]
    together = torch.autograd.grad(model.loss(batches[0]) + 2 * model.loss(batches[1]), parameters)
    assert_close(together, [first + 2 * second for first, second in zip(*apart, strict=True)])


@BACKENDS
def test_copies_and_pickles(backend):
    model = SASRec(CONFIG, backend=backend).eval()
    states = model(PADDED)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(PADDED), states)


def test_float64_takes_the_torch_back_end_and_a_named_one_refuses():
    assert SASRec(CONFIG).double().backend.name == "torch"
    with pytest.raises(BackendError, match="float64"):
        SASRec(CONFIG, backend="cpu").double()(PADDED)


BATCH = Batch.from_padded(PADDED, PADDED, PADDED, CONFIG)
PACKED = BATCH.packed


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (BATCH._replace(packed=PACKED._replace(items=PACKED.items + 9)), "out of range"),
        (BATCH._replace(packed=PACKED._replace(positions=PACKED.positions + 1)), "out of range"),
        (BATCH._replace(packed=PACKED._replace(offsets=PACKED.offsets + 1)), "rise from 0"),
        (BATCH._replace(packed=PACKED._replace(row_ids=PACKED.row_ids[1:])), "row_ids has shape"),
        (BATCH._replace(targets=-BATCH.targets), "out of range"),
        (BATCH._replace(negatives=None), "needs a batch with negatives"),
        (BATCH._replace(negatives=BATCH.negatives[1:]), "shared by position"),
        (BATCH._replace(seen=Ragged.from_lists([[1]])), "seen has shape"),
        (BATCH._replace(seen=Ragged.from_lists([[1], [2], [10]])), "out of range"),
        (BATCH._replace(seen=Ragged.from_lists([[1], [3, 2], []])), "sorted"),
        (BATCH._replace(seen=Ragged(PACKED.items, torch.tensor([2, 0, 0]), torch.tensor([1, 0, 0]))), "seen"),
        (BATCH._replace(log_q=torch.zeros(9)), "log_q has shape"),
        (PADDED, "Batch.from_padded"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(InputError, match=message):
        SASRec(CONFIG).loss(batch)


@BACKENDS
def test_log_q_may_give_padding_no_chance(backend):
    model, objective = SASRec(CONFIG, backend=backend).eval(), Objective("sampled-softmax")
    batch = Batch.from_padded(PADDED, PADDED + 1, PADDED.flip(1), CONFIG)
    log_q = (torch.arange(10) / 45).log()
    found = model.loss(batch._replace(log_q=log_q), objective)
    assert found > 0 and found == model.loss(batch._replace(log_q=log_q.clamp(min=-9)), objective)


def test_a_gradient_penalty_is_refused_rather_than_ignored():
    model = SASRec(CONFIG, backend="cpu")
    for value in (model.loss(BATCH), model(PADDED).sum()):
        with pytest.raises(RuntimeError, match="second derivative"):
            torch.autograd.grad(value, model.items.weight, create_graph=True)


def test_histories_may_come_from_a_generator_but_not_flat():
    assert Packed.from_histories(iter([iter([1, 2]), [3]]), CONFIG).items.tolist() == [1, 2, 3]
    with pytest.raises(InputError, match="list of lists"):
        Packed.from_histories([1, 2], CONFIG)


def test_a_position_has_one_target():
    with pytest.raises(InputError, match="targets have shape"):
        Batch.from_padded(PADDED, torch.stack([PADDED, PADDED], 2), None, CONFIG)
