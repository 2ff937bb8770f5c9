"""The three public ops beside eager and compiled PyTorch, on one batch of dense data.

Dropout is off, which lets PyTorch use its own fused attention.
"""

import time

import pytest
import torch
import torch.nn.functional as F

from sasrec_fast.baselines.batching import rows_of
from sasrec_fast.ops import causal_attention, ffn, sampled_scores
from sasrec_fast.spec.packed import spread

from .harness.case import OURS
from .harness.contenders import on

SEQUENCES, NEGATIVES = 128, 32
SPEEDUP = 2  # over compiled PyTorch, forward and backward together


def attention_case(lengths, config, random):
    """PyTorch is handed a padded batch, so it pays nothing to make one."""
    rows, index = spread(lengths)
    offsets, longest = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())

    def padded(tokens):
        return (
            tokens.new_zeros(len(lengths), longest, 1, config.dim)
            .index_put_((rows, index), tokens)
            .transpose(1, 2)
        )

    return {
        "inputs": [random(len(rows), 1, config.dim) for _ in "qkv"],
        "ours": lambda q, k, v: causal_attention(q, k, v, offsets, longest=longest),
        "stock": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        "flops": 4 * config.dim * int((lengths * (lengths + 1) // 2).sum()),
        "to_stock": padded,
        "from_stock": lambda cells: cells.transpose(1, 2)[rows, index],
    }


def ffn_case(lengths, config, random):
    tokens, dim = int(lengths.sum()), config.dim

    def stock(x, scale, shift, w1, b1, w2, b2):
        return x + F.linear(F.linear(F.layer_norm(x, (dim,), scale, shift, 1e-8), w1, b1).relu(), w2, b2)

    layers = [random(*shape) / dim**0.5 for shape in [(dim, dim), (dim,)] * 2]
    inputs = [random(tokens, dim), random(dim), random(dim), *layers]
    return {"inputs": inputs, "ours": ffn, "stock": stock, "flops": 4 * tokens * dim**2}


def scores_case(lengths, config, random):
    tokens = int(lengths.sum())
    ids = torch.randint(config.items + 1, (tokens, NEGATIVES), device=lengths.device)
    return {
        "inputs": [random(tokens, config.dim), random(config.items + 1, config.dim)],
        "ours": lambda hidden, table: sampled_scores(hidden, table, ids),
        "stock": lambda hidden, table: (rows_of(table, ids) @ hidden[..., None])[..., 0],
        # The compiler can fuse the gather into this form, where a batched product needs all the rows stored.
        "for_compiler": lambda hidden, table: (rows_of(table, ids) * hidden[:, None]).sum(2),
        "flops": 2 * ids.numel() * config.dim,
    }


OPS = {"causal_attention": attention_case, "ffn": ffn_case, "sampled_scores": scores_case}


@pytest.mark.parametrize(
    "who", [OURS, "eager PyTorch", "compiled PyTorch"], ids=["ours", "eager", "compiled"]
)
@pytest.mark.parametrize("name", OPS)
def test_op(case, dense, name, who, device, tiny):
    lengths = torch.as_tensor(dense.split.train.lengths[: 4 if tiny else SEQUENCES], device=device)
    op = OPS[name](
        lengths.clamp(1, dense.config.max_len), dense.config, lambda *s: torch.randn(s, device=device)
    )
    upstream = torch.randn_like(op["ours"](*op["inputs"]))

    def contender(who, form="stock"):
        """Its forward and backward passes, and what turns their results into packed ones."""
        function = op["ours" if who == OURS else form]
        if who == "compiled PyTorch":
            function = torch.compile(function, dynamic=False, backend="eager" if tiny else "inductor")
        into, back = (
            op[way] if way in op and who != OURS else torch.clone for way in ("to_stock", "from_stock")
        )
        leaves, slope, outputs = (
            [into(tensor).requires_grad_() for tensor in op["inputs"]],
            into(upstream),
            [],
        )

        def forward():
            outputs[:] = [function(*leaves)]
            return outputs[0].detach()

        return forward, lambda: torch.autograd.grad(outputs.pop(), leaves, slope), back

    def answer(forward, backward, back):
        return [back(tensor) for tensor in (forward(), *backward())]

    def best_seconds(passes):
        laps = []
        for _ in range(3):
            start = time.perf_counter()
            passes[0](), passes[1]()
            if device == "cuda":
                torch.cuda.synchronize()
            laps.append(time.perf_counter() - start)
        return min(laps)

    try:
        forward, backward, back = passes = contender(who)
        if who == "compiled PyTorch" and "for_compiler" in op:  # the rival gets whichever is faster
            forward, backward, back = min(passes, contender(who, "for_compiler"), key=best_seconds)
        found = answer(forward, backward, back)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        pytest.skip(f"torch.compile cannot run here: {str(error).splitlines()[0]}")
    for tensor, expected in zip(
        found, answer(*contender("eager PyTorch" if who == OURS else OURS)), strict=True
    ):
        assert (tensor - expected).norm() <= 2e-3 * expected.norm()  # a ReLU at zero may fall either way

    target = SPEEDUP if (who, device) == ("compiled PyTorch", "cpu") else None
    for direction, timed, setup, work, least in (
        ("forward and backward", lambda: (forward(), backward()), None, 3, target),
        ("forward", forward, None, 1, None),
        ("backward", backward, forward, 2, None),
    ):
        facts = {"data": dense, "who": who, "flops": work * op["flops"] if device == "cpu" else None}
        what = on(f"{name}, {direction}", device)
        case.time(what, timed, setup=setup, rounds=15, warmup=3, speedup_at_least=least, **facts)
