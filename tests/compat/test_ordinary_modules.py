"""Whatever people do to an nn.Module works on the drop-in class and on our own."""

import copy
import io
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sasrec_fast
from sasrec_fast import compat

SEQS = np.array([[0, 0, 0, 3, 1, 4], [5, 9, 2, 6, 5, 3], [0, 0, 0, 0, 0, 8], [0, 2, 7, 1, 8, 2]])


def build(kind, backend, dropout=0.0):
    torch.manual_seed(0)
    if kind == "own":
        model = sasrec_fast.SASRec(sasrec_fast.SASRecConfig(9, 8, 2, 2, 6, dropout), backend)
    else:
        args = SimpleNamespace(hidden_units=8, num_heads=2, num_blocks=2, maxlen=6, dropout_rate=dropout)
        model = compat.SASRec(4, 9, args, backend=backend)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def run(model, seqs=SEQS):
    inner = getattr(model, "module", model)
    return model(None, seqs, seqs, seqs)[0] if isinstance(inner, compat.SASRec) else model(seqs)


def loss(model, seqs=SEQS):
    return run(model, seqs).sin().sum()


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.fixture(params=["drop-in torch", "drop-in cpu", "own torch", "own cpu"])
def make(request):
    return lambda dropout=0.0: build(*request.param.split(), dropout)


def test_dropout_is_on_in_training_and_fixed_by_the_seed(make):
    model = make(0.3)
    torch.manual_seed(5)
    first, second = run(model), run(model)
    torch.manual_seed(5)
    assert torch.equal(run(model), first) and not torch.equal(first, second)
    assert torch.equal(run(model.eval()), run(make()))
    assert not torch.equal(run(model.train()), run(make()))


def test_copies_are_equal_and_separate(make):
    model, file = make(), io.BytesIO()
    before = run(model)
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    for parameter in model.parameters():
        parameter.data.mul_(2)
    assert all(torch.equal(run(other), before) for other in copies)


@pytest.mark.parametrize("kind", ["drop-in", "own"])
def test_to_changes_the_type_and_with_it_the_back_end(kind):
    model = build(kind, "auto")
    before = run(model)
    assert run(model.to(torch.float64)).dtype == torch.float64 and model.backend.name == "torch"
    assert_close(run(model).float(), before)
    assert torch.equal(run(model.to("cpu", torch.float32)), before)


def test_an_edit_of_any_weight_shows_in_the_next_call(make):
    model, exact = make().eval(), make().eval()
    exact.requested_backend = "torch"
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        run(model)
        ours.data.add_(torch.randn_like(ours), alpha=0.1)
        theirs.data = ours.data.clone()
        assert_close(run(model), run(exact), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("graph", [True, False])
def test_predictions_follow_every_way_of_changing_a_weight(make, graph):
    """The cpu back end keeps its view of the weights between such calls."""

    def predict(model):
        with torch.set_grad_enabled(graph):
            is_drop_in = isinstance(model, compat.SASRec)
            return model.predict(None, SEQS, [1, 2]) if is_drop_in else model.user_vectors(SEQS)

    model = make().eval()
    table, square = (next(p for p in model.parameters() if p.shape == shape) for shape in [(10, 8), (8, 8)])
    for change in (
        lambda: table.data.mul_(2),
        lambda: setattr(table, "data", table.data + 1),
        lambda: setattr(square, "data", square.data.T),
        lambda: square.data.mul_(2),
        lambda: model.load_state_dict(make().state_dict(), assign=True),
        lambda: model.share_memory().get_parameter(next(iter(model.state_dict()))).data.mul_(2),
    ):
        before = predict(model)
        change()
        assert torch.equal(predict(model), predict(copy.deepcopy(model)))
        assert not torch.equal(predict(model), before)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("final_norm", lambda m: setattr(m.final_norm, "eps", 0.5)),
        ("final_norm", lambda m: setattr(m, "final_norm", nn.RMSNorm(8))),
        ("blocks.1", lambda m: m.blocks[1].register_forward_hook(print)),
        ("blocks", lambda m: m.blocks.append(m.blocks[0])),
    ],
)
def test_our_own_class_refuses_a_change_that_its_kernels_would_miss(name, change):
    model = build("own", "auto")
    change(model)
    for call in (model, model.user_vectors):
        with pytest.raises(sasrec_fast.InputError, match=f"^{name} was replaced"):
            call(SEQS)


def test_frozen_parameters_get_no_gradient_and_change_no_other(make):
    whole = make()
    loss(whole).backward()
    for parity in (0, 1):
        model = make()
        for parameter in list(model.parameters())[parity::2]:
            parameter.requires_grad_(False)
        loss(model).backward()
        assert all(gradient is None for gradient in gradients(model)[parity::2])
        assert_close(gradients(model)[1 - parity :: 2], gradients(whole)[1 - parity :: 2])
    assert not run(whole.requires_grad_(False)).requires_grad


def test_two_passes_before_one_backward_equal_accumulation(make):
    together, apart = make(0.3), make(0.3)
    torch.manual_seed(1)
    (loss(together) + loss(together, SEQS[1:, 2:])).backward()
    torch.manual_seed(1)
    loss(apart).backward()
    loss(apart, SEQS[1:, 2:]).backward()
    assert_close(gradients(together), gradients(apart), rtol=1e-4, atol=1e-5)


def test_a_kept_graph_gives_the_same_gradient_again(make):
    model = make(0.3)
    value = loss(model)
    assert_close(*(torch.autograd.grad(value, list(model.parameters()), retain_graph=True) for _ in range(2)))


def test_clipping_scales_every_gradient_once(make):
    model = make()
    loss(model).backward()
    before = [gradient.clone() for gradient in gradients(model)]
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert norm > 0.01
    assert_close(gradients(model), [gradient * 0.01 / norm for gradient in before])


def test_inference_mode_leaves_nothing_behind(make):
    model = make()
    with torch.inference_mode():
        quiet = run(model)
    loss(model).backward()
    assert torch.equal(quiet, run(model))


def test_ids_may_have_any_type_and_stride(make):
    model = make()
    frozen = SEQS.copy()
    frozen.flags.writeable = False
    arrays = [SEQS.astype(kind) for kind in ("i1", "u1", "i2", "u2", "i4", "u4", "u8", ">i4")]
    strided = [np.asfortranarray(SEQS), SEQS[::-1, ::-1].copy()[::-1, ::-1], SEQS.repeat(2, 1)[:, ::2]]
    tensors = [
        torch.tensor(SEQS, dtype=kind) for kind in (torch.uint8, torch.int16, torch.int32, torch.int64)
    ]
    for seqs in (*arrays, *strided, *tensors, torch.tensor(SEQS.T).T, frozen, SEQS.tolist(), tuple(SEQS)):
        assert torch.equal(run(model, seqs), run(model))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_the_batch_may_be_reused_before_backward(make, wrap, dtype):
    model, untouched, seqs = make(), make(), SEQS.astype(dtype)
    value = loss(model, wrap(seqs))
    seqs[:] = 1
    value.backward()
    loss(untouched).backward()
    assert_close(gradients(model), gradients(untouched))


def test_distributed_data_parallel_averages_two_processes(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, __file__, str(tmp_path / "store")]
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def work(store, rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for kind in ("drop-in", "own"):
        alone, shared = build(kind, "auto"), nn.parallel.DistributedDataParallel(build(kind, "auto"))
        for _ in range(2):  # a parameter that the first step missed fails the second
            (loss(alone) / 2).backward()
            loss(shared, SEQS[rank::2]).backward()
            assert_close(gradients(shared), gradients(alone), rtol=1e-4, atol=1e-4)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    work(sys.argv[1], int(sys.argv[2]))
