"""Are the answers right, at full size? These parts share the GPU, so none of them tunes its tiles."""

from functools import partial

import torch

from sasrec_fast import Objective, SASRecConfig
from sasrec_fast.model.learner import as_ragged
from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.ops.triton.backend import TritonBackend
from sasrec_fast.ops.triton.probes import TOLERANCES, StepVariant, Variant, worst_error
from sasrec_fast.ops.triton.step import ACTIVATION_TYPES
from sasrec_fast.spec.config import PRECISIONS, AdamSettings

from .workload import Checks, Workload, largest_difference


def against_float64(work: Workload, variant: Variant | StepVariant) -> dict:
    """Twice: a race shows as a difference between runs, which atomic sums alone keep tiny."""
    sizes = (work.lengths, work.config.items)
    exact = variant.results(Backend(), True, *sizes)
    first, second = (variant.results(TritonBackend(checks=False), False, *sizes) for _ in range(2))
    error, between = max(worst_error(first, exact), worst_error(second, exact)), worst_error(first, second)
    allowed = TOLERANCES[variant.precision]
    return {"ok": error <= allowed and between <= allowed / 10, "error": error, "between runs": between}


def kernels(work: Workload, precision: str) -> Checks:
    dtype = ACTIVATION_TYPES[precision]
    for dim, heads, hidden, negatives in (
        [(10, 2, 12, 1)] if work.tiny else [(50, 1, 50, 1), (128, 2, 512, 256)]
    ):
        mixed = {"qkv": 1, "attention_out": 1, "ffn": hidden, "layer_norm": 1, "shared_loss": 1}
        mixed |= {"sampled_scores": negatives, "gathered_loss": negatives}
        uniform = {
            "embed": 1,
            "causal_attention": heads,
            "last_query_attention": heads,
            "top_k": 128,
            "rank": 1,
            "top_k_with_bonuses": 16,
            "rank_with_bonuses": 1,
        }
        for learned, sizes in ((torch.float32, mixed), (dtype, uniform)):
            for op, size in sizes.items():
                variant = Variant(op, work.device, dtype, learned, dim, size)
                yield f"{op}, width {dim}", partial(against_float64, work, variant)
    if precision == "bf16":  # these have one variant each
        for op in ("pack", "negatives", "adam"):
            variant = Variant(op, work.device, torch.float32, torch.float32, work.config.dim)
            yield op, partial(against_float64, work, variant)
        muon = Variant(
            "muon", work.device, torch.float32, torch.float32, work.config.dim, 2 * work.config.dim
        )
        yield "muon", partial(against_float64, work, muon)
        yield "rows past 2^31 numbers", partial(far_rows, work.device)


def far_rows(device: torch.device) -> dict:
    """Only the rows that are read are ever touched, so on a CPU the table takes no memory."""
    table = torch.empty(2**25 + 8, 64, dtype=torch.bfloat16, device=device)
    ids = torch.tensor([[1, len(table) - 1], [len(table) - 8, 2]], dtype=torch.int32, device=device)
    table[ids.flatten()] = torch.arange(1, 5).to(table)[:, None]
    scores = TritonBackend(checks=False).sampled_scores(torch.ones_like(table[:2]), table, ids)
    return {"ok": scores.tolist() == [[64, 128], [192, 256]]}


def steps(work: Workload) -> Checks:
    dim = work.config.dim
    paper = SASRecConfig(1, dim, blocks=work.config.blocks)
    other = SASRecConfig(
        1, dim, 2, 1, wiring="post", activation="gelu", embedding_norm=True, dropout_sites="epahf",
        tied_output=False, padding="zeroed", scores="cosine",
    )  # fmt: skip
    cases = [(precision, paper, Objective()) for precision in (["bf16"] if work.tiny else PRECISIONS)]
    cases += [(work.half, other, Objective("sampled-softmax", 8, sampling="in-batch", sharing="batch"))]
    for precision, config, objective in cases:
        adam = AdamSettings(lazy=config is other, clip=1.0, muon=float(config is other))
        variant = StepVariant.of(
            config, StepSettings(objective=objective, adam=adam, precision=precision), work.device
        )
        yield (
            f"{config.wiring} wiring, {objective.loss}, {precision}",
            partial(against_float64, work, variant),
        )


def replay(work: Workload) -> Checks:
    def compare(precision: str, objective: Objective) -> dict:
        runs = []
        for graphs in (True, False):
            stepper = work.stepper(TritonBackend(checks=not work.tiny, tiles={}), precision, objective)
            stepper.graphs = graphs
            losses = [
                loss
                for epoch in range(2)
                for loss in stepper.run(work.plan(epoch, steps=1 if work.tiny else 4))
            ]
            runs.append((losses, [[stepper.adam.table_moments]], stepper.bucket.replay is not None))
        (losses, moments, replayed), (plain_losses, plain_moments, _) = runs
        apart = largest_difference(losses, plain_losses), worst_error(moments, plain_moments)
        # A replay that kept its key, batch or rate would be off by the moments' whole size.
        ok = (replayed or work.tiny) and apart[0] <= 1e-3 and apart[1] <= 0.05
        return {"ok": ok, "losses apart": apart[0], "moments apart": apart[1]}

    for precision, objective in [(work.half, Objective()), ("fp32", Objective("softmax"))][
        : 1 if work.tiny else 2
    ]:
        yield f"{objective.loss}, {precision}", partial(compare, precision, objective)


def training(work: Workload) -> Checks:
    def ndcg(backend: Backend, weights) -> float:
        held_out = work.split.validation
        histories = as_ragged(held_out.inputs).to(work.device)
        with torch.no_grad():
            users = backend.last_hidden(weights, work.config, backend.pack(histories, work.config))
            ranks = backend.rank(
                users, weights.items.inputs, torch.tensor(held_out.targets).to(work.device), histories
            )
        return float(((ranks < 10) / (ranks.float() + 2).log2()).mean())

    def train(precision: str) -> dict:
        backend, first = TritonBackend(checks=not work.tiny, tiles={}), work.plan(steps=5)
        expected = work.stepper(Backend(), "fp32").run(first)
        stepper = work.stepper(backend, precision)
        before, losses = ndcg(backend, stepper.weights), stepper.run(first)
        apart = largest_difference(losses, expected)
        for epoch in range(1, 1 if work.tiny else 40):
            losses = stepper.run(work.plan(epoch))
        after = ndcg(backend, stepper.weights)
        learned = work.tiny or (losses[-1] < expected[0] and after > 2 * before)
        return {
            "ok": apart <= max(1e-3, TOLERANCES[precision] / 4) and learned,
            "first losses apart from PyTorch's": apart,
            "last loss": losses[-1],
            "NDCG@10 before": before,
            "NDCG@10 after": after,
        }

    for precision in ["fp32"] if work.tiny else ["fp32", "bf16", "fp16"]:
        yield precision, partial(train, precision)
