"""How fast, in the card's 16 bits, beside stock PyTorch. Rivals get padded batches ready on the device."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from sasrec_fast import Batch, Objective, ReferenceSASRec
from sasrec_fast.kernels.gpu.tiles import OFFERS, Choice, arithmetic_of
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import placed
from sasrec_fast.ops.triton.samples import Samples
from sasrec_fast.ops.triton.step import ACTIVATION_TYPES

from .workload import Checks, Workload, largest_difference

OURS = "sasrec-fast"


def _compiled(work: Workload, function: Callable) -> Callable:
    return torch.compile(function, **({"backend": "eager"} if work.tiny else {"mode": "reduce-overhead"}))


def _race(what: str, contenders: dict[str, Callable[[], float]]) -> Checks:
    """Ours goes first, and each rival's time is also given as a multiple of it."""
    times = {}

    def row(who: str) -> dict:
        times[who] = contenders[who]()
        return {"ok": True, "ms": times[who], "times ours": times[who] / times.get(OURS, math.nan)}

    for who in contenders:
        yield f"{what}, {who}", partial(row, who)


def _our_epoch(work: Workload, precision: str, tiles: Choice | None = None) -> tuple[float, list[float]]:
    """Its time, with planning and the upload, and its first losses. No `tiles` means tuned ones."""
    stepper = work.stepper(TritonBackend(checks=tiles is None and not work.tiny, tiles=tiles), precision)
    losses = stepper.run(work.plan(steps=1 if work.tiny else 4))
    if not all(map(math.isfinite, losses)):
        raise ArithmeticError(f"the losses are {losses}")
    plan = work.plan(steps=1 if work.tiny else None)
    return work.milliseconds(lambda: stepper.run(plan)), losses


@contextlib.contextmanager
def fused_attention(device: torch.device) -> Iterator[None]:
    """With a mask, PyTorch's fused kernels take only heads of a multiple of 8, so heads are padded to that.

    Otherwise it would quietly use unfused attention at width 50. On a GPU that is an error here.
    """
    stock = F.scaled_dot_product_attention

    def padded(q: Tensor, k: Tensor, v: Tensor, *rest) -> Tensor:
        size = q.shape[-1]
        return stock(*(F.pad(x, (0, -size % 8)) for x in (q, k, v)), *rest, scale=size**-0.5)[..., :size]

    allowed = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with (
        mock.patch.object(F, "scaled_dot_product_attention", padded),
        sdpa_kernel(allowed + [SDPBackend.MATH] * (device.type == "cpu")),
    ):
        yield


def _reference_epoch(work: Workload, compiled: bool = False, fused: bool = True) -> float:
    config, (values, starts, ends) = work.config, work.plan().windows
    columns = ends[:, None] - config.max_len - 1 + torch.arange(config.max_len + 1)
    events = values[columns.clamp(min=0)].long() * (columns >= starts[:, None])
    batches = F.pad(events, (0, 0, 0, -len(events) % work.batch_size)).to(work.device).split(work.batch_size)
    model = ReferenceSASRec(config).to(work.device)
    optimizer = torch.optim.Adam(model.parameters(), work.rate, (0.9, 0.98), fused=True)
    scaler = torch.amp.GradScaler(work.device.type, 2.0**10, enabled=work.half == "fp16")

    def loss_of(batch: Tensor) -> Tensor:
        inputs, targets = batch[:, :-1], batch[:, 1:]
        with torch.autocast(work.device.type, ACTIVATION_TYPES[work.half]):
            states, real = model(inputs), inputs != 0
        negatives = torch.randint_like(targets, 1, config.items + 1)
        positive, negative = ((states * model.items(ids)).sum(2) for ids in (targets, negatives))
        return ((F.softplus(-positive) + F.softplus(negative)) * real).sum() / real.sum()

    loss = _compiled(work, loss_of) if compiled else loss_of

    def epoch() -> None:
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(loss(batch)).backward()
            scaler.step(optimizer)
            scaler.update()

    with fused_attention(work.device) if fused else sdpa_kernel(SDPBackend.MATH):
        return work.milliseconds(epoch)


def epochs(work: Workload) -> Checks:
    contenders = {
        OURS: lambda: _our_epoch(work, work.half)[0],
        f"{OURS} in fp32": lambda: _our_epoch(work, "fp32")[0],
        "eager PyTorch": partial(_reference_epoch, work, fused=False),
        "fused SDPA": partial(_reference_epoch, work),
        "torch.compile with CUDA graphs": partial(_reference_epoch, work, compiled=True),
    }
    return _race(f"epoch in {work.half}", contenders)


def kernels(work: Workload) -> Checks:
    """Forward and backward on one batch, by the GPU's clock."""
    ours, stock, dim = TritonBackend(checks=not work.tiny), Backend(), work.config.dim

    def timed(function: Callable, *arguments, compiled: bool = False) -> Callable[[], float]:
        def measure() -> float:
            inputs = placed(arguments, work.device, exact=False)
            leaves = [
                t for t in torch.utils._pytree.tree_leaves(inputs) if getattr(t, "requires_grad", False)
            ]
            call = _compiled(work, function) if compiled else function
            return work.device_milliseconds(lambda: torch.autograd.grad(call(*inputs).sum(), leaves))

        return measure

    def race(what: str, our_run: Callable[[], float], rival: str, *call) -> Checks:
        return _race(what, {OURS: our_run, rival: timed(*call), "torch.compile": timed(*call, compiled=True)})

    def samples(size: int) -> Samples:
        dtype = ACTIVATION_TYPES[work.half]
        return Samples(dtype, dtype, dim, size, work.lengths, work.config.items)

    q, k, v, sequences, dropout = list(samples(1).calls("causal_attention"))[-1].arguments
    padded = [
        pad_sequence(x.detach().split(work.lengths), True).transpose(1, 2).requires_grad_() for x in (q, k, v)
    ]
    our_run = timed(ours.causal_attention, q, k, v, sequences._replace(key_bias=None), dropout)
    yield from race("attention", our_run, "fused SDPA", _stock_attention, *padded)

    call = next(samples(dim).calls("ffn")).arguments
    yield from race("feed-forward", timed(ours.ffn, *call), "eager PyTorch", _stock_ffn, *call[:2])

    for negatives in (1, 3) if work.tiny else (1, 256):
        hidden, table, batch, *_ = next(samples(negatives).calls("gathered_loss")).arguments
        batch = Batch(batch.packed, batch.targets, batch.negatives, batch.target_count)
        our_run = timed(ours.scoring_loss, hidden, table, batch, Objective("bce", negatives), False)
        ids = torch.cat([batch.targets[:, None], batch.negatives], 1)
        yield from race(
            f"BCE with {negatives} negatives", our_run, "eager PyTorch", _stock_bce, stock, hidden, table, ids
        )


def _stock_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Heads are padded here as flash attention pads them: a T4 has none, and would go unfused."""
    size = q.shape[-1]
    q, k, v = (F.pad(x, (0, -size % 8)) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, None, 0.2, True, scale=size**-0.5)[..., :size]


def _stock_ffn(x: Tensor, weights) -> Tensor:
    normed = F.layer_norm(x, x.shape[1:], *weights.norm)
    return normed + F.dropout(
        F.linear(F.dropout(F.linear(normed, *weights.up).relu(), 0.2), *weights.down), 0.2
    )


def _stock_bce(stock: Backend, hidden: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    scores = stock.sampled_scores(hidden, table, ids).float()
    return (F.softplus(-scores[:, 0]) + F.softplus(scores[:, 1:]).sum(1)).mean()


def tile_sweep(work: Workload) -> Checks:
    """An epoch with each tile for the paper's model. A time counts only if the losses stay the same."""
    standard = {}

    def row(tiles: Choice) -> dict:
        try:
            time, losses = _our_epoch(work, work.half, tiles)
        except triton.OutOfResources as error:
            return {"ok": bool(tiles), "failure": f"left out on this card: {error}"}
        first_time, first_losses = standard.setdefault("run", (time, losses))
        apart = largest_difference(losses, first_losses)
        return {
            "ok": apart <= 2e-3,
            "ms": time,
            "times the defaults'": time / first_time,
            "losses apart": apart,
        }

    yield "the defaults", partial(row, {})
    arithmetic = arithmetic_of(ACTIVATION_TYPES[work.half], False, work.device)
    kinds = {kind: OFFERS[kind][arithmetic] for kind in ("attention", "linear", "weight_gradient")}
    cases = [(kind, index) for kind, tiles in kinds.items() for index in range(1, len(tiles))]
    for kind, index in cases[:1] if work.tiny else cases:
        yield f"{kind} with {kinds[kind][index].name}", partial(row, {kind: index})
