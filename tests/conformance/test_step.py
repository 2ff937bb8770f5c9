"""Optimizer steps: each back end's fastest stepper and its op-by-op one, against float64 op by op."""

import itertools
import math

import pytest
import torch

from sasrec_fast.ops.backend import Backend
from sasrec_fast.ops.definition.adam import Gradients
from sasrec_fast.ops.step import Stepper, StepSettings
from sasrec_fast.spec.config import AdamSettings

from .cases import (
    LENGTHS,
    SAMPLED_LOSSES,
    SAMPLINGS,
    SHARINGS,
    VARIANTS,
    GateWatcher,
    cases,
    config_of,
    objective_of,
    plan_of,
    small,
    weights_of,
)
from .harness import INTERPRETED, assert_identical, convert, named, threads

STEPS = 2 if INTERPRETED else 10
# Adam divides by a gradient's size, so at the usual 1e-8 a gradient that is pure rounding (that of the keys'
# bias) moves its weight by a whole learning rate. `test_adam` covers the usual value, on given gradients.
CALM = {"eps": 1e-3}
# Many times the rounding of a ReLU's input after ten steps.
GATE_MARGIN = 3e-5


def settings_of(objective=None, precision="fp32", team=None, **adam):
    adam = AdamSettings(**CALM | adam)
    return StepSettings(
        objective=objective or objective_of(), adam=adam, seed=7, precision=precision, team=team
    )


def state_of(adam):
    """Each moment is compared on its own scale."""
    return {name: tuple(kept) if "moments" in name else kept for name, kept in adam.state_dict().items()}


def trained(backend, weights, config, settings, plan, events, make=None):
    stepper = (make or type(backend).stepper)(backend, weights, config, settings, events)
    losses = torch.tensor(stepper.run(plan), dtype=torch.float64)
    return {"losses": losses, "weights": weights, "adam": state_of(stepper.adam)}


def trained_op_by_op(*inputs):
    return trained(*inputs, make=Stepper)


def training_inputs(config, settings, lengths=None, batch_size=3):
    """The first seed on which no ReLU comes near its corner in any step."""
    lengths = lengths or [(5 * user) % 13 + 1 + 7 * (user % 7 == 1) for user in range(STEPS * batch_size - 1)]
    for seed in range(50):
        torch.manual_seed(seed)
        inputs = weights_of(config), config, settings, *plan_of(lengths, config, batch_size, first_step=3)
        watcher = GateWatcher()
        if config.activation == "relu":
            trained(watcher, *convert(inputs, torch.float64))
        if watcher.nearest > GATE_MARGIN:
            return inputs
    raise AssertionError("too many gates: use a smaller case, or GELU")


@pytest.fixture(scope="module")
def inputs_for():
    """`training_inputs`, worked out once for all subjects."""
    known = {}

    def find(*arguments):
        if arguments not in known:
            known[arguments] = training_inputs(*arguments)
        return known[arguments]

    return find


@pytest.mark.parametrize("variant", cases(VARIANTS, ["default", "pre-everything", "normed-column"]))
def test_ten_steps(agree, inputs_for, variant):
    agree(trained, *inputs_for(config_of(variant), settings_of()))


@pytest.mark.parametrize("variant", cases(["default", "recbole", "post-bare"], ["1-block"]))
def test_ten_steps_op_by_op(agree, inputs_for, variant):
    agree(trained_op_by_op, *inputs_for(config_of(variant), settings_of()))


@pytest.mark.parametrize(
    ("loss", "sharing", "sampling", "exclude_seen"),
    cases(
        [
            (*kind, index % 4 != 0)
            for index, kind in enumerate(itertools.product(SAMPLED_LOSSES, SHARINGS, SAMPLINGS))
        ]
        + [("softmax", "position", "uniform", False)],
        [
            ("softmax", "position", "uniform", True),
            ("sampled-softmax", "batch", "in-batch", True),
            ("sampled-softmax", "position", "popularity", True),
            ("gbce", "sequence", "uniform", False),
        ],
    ),
)
def test_steps_of_every_objective(agree, loss, sharing, sampling, exclude_seen):
    objective = objective_of(loss, 5, sharing, sampling, exclude_seen=exclude_seen, temperature=0.8)
    config = config_of("1-block", activation="gelu")
    agree(trained, *training_inputs(config, settings_of(objective), [4, 20, 1, 9, 2, 6, 1], batch_size=4))


ADAM_OPTIONS = {
    "plain": {},
    "lazy": {"lazy": True},
    "clipped": {"clip": 0.05},
    "unreached clip": {"clip": 1e3},
    "decay": {"weight_decay": 0.5},
    "everything": {"lazy": True, "clip": 0.05, "weight_decay": 0.5, "beta1": 0.8, "beta2": 0.9},
}


@pytest.mark.parametrize(
    ("options", "tied"), cases(itertools.product(ADAM_OPTIONS, [True, False]), [("everything", False)])
)
def test_ten_steps_of_every_optimizer(agree, options, tied):
    config = config_of("1-block", items=300, activation="gelu", tied_output=tied)
    agree(trained, *training_inputs(config, settings_of(**ADAM_OPTIONS[options])))


@pytest.mark.parametrize(
    ("dim", "tied", "sharing", "decay"),
    [(50, True, "position", 0.0), (7, False, "sequence", 0.5), (130, False, "batch", 0.5)],
)
def test_updates_that_are_put_off_give_the_same_bits(subject, dim, tied, sharing, decay):
    """On the cpu back end, a row takes dense Adam's updates when it is read. In a team it never waits."""
    config = config_of("1-block", dim=dim, items=600, activation="gelu", tied_output=tied)
    lengths = [1 + 11 * user % 19 for user in range(40)] + [20] * 4 + [3] * 8  # one step touches many rows
    weights, (plan, events) = weights_of(config), plan_of(lengths, config, batch_size=4)
    results = []
    for team in (None, LoneRank(0, 1)):
        settings = settings_of(objective_of("gbce", 2, sharing), team=team, weight_decay=decay, eps=1e-8)
        own = convert(weights, torch.float32, subject.device)
        with threads(2):  # one that would wait brings rows up to date instead
            results.append(trained(subject.backend, own, config, settings, plan, events))
    assert_identical(*results)


class InterruptedRates(list):
    def __iter__(self):
        yield from self[:-1]
        raise KeyboardInterrupt


@pytest.mark.parametrize("cause", ["interrupt", "overflow"])
def test_a_run_that_is_cut_short_leaves_no_row_behind(subject, cause):
    if subject.backend.name != "cpu":
        pytest.skip("only the cpu back end puts updates off")
    config, settings = config_of("1-block", items=600, tied_output=False), settings_of(weight_decay=0.5)
    weights, (plan, events) = weights_of(config), plan_of([3, 5, 4, 2, 6, 1, 4, 3], config, batch_size=2)
    events.clamp_(min=2)
    events[plan.windows.starts[-1]] = 1  # read by the last step alone
    weights.items.inputs.data[1] = 1e38 if cause == "overflow" else 0
    own = convert(weights, torch.float32, subject.device)
    stepper = subject.backend.stepper(own, config, settings, events)
    if cause == "interrupt":
        with pytest.raises(KeyboardInterrupt):
            stepper.run(plan._replace(rates=InterruptedRates(plan.rates)))
    else:
        assert math.isnan(stepper.run(plan)[3])
    never_waiting = settings_of(weight_decay=0.5, team=LoneRank(0, 1))
    shorter = plan._replace(rates=plan.rates[:-1])
    expected = trained(subject.backend, subject.place(weights), config, never_waiting, shorter, events)
    assert_identical((own, state_of(stepper.adam)), (expected["weights"], expected["adam"]))


@pytest.mark.parametrize(
    ("options", "variant", "dim"),
    cases(
        [(options, "untied", 50) for options in ADAM_OPTIONS]
        + [("lazy", "1-block", dim) for dim in (1, 64, 200)],
        [("plain", "1-block", 10), ("everything", "untied", 10)],
    ),
)
def test_adam(agree, options, variant, dim):
    config = config_of(variant, dim=dim, blocks=1)
    weights = weights_of(config)
    dense, rows = (
        sum(part.numel() for part in weights.dense(config)),
        len(weights.items.trained()) * (config.items + 1),
    )
    steps = []
    for step in range(STEPS):
        touched = (torch.rand(rows) < 0.3 * (step != 4)).nonzero()[:, 0].int()
        values = torch.randn(len(touched), dim) * (torch.arange(len(touched)) != 2)[:, None]
        sizes = 10 ** torch.linspace(-10, 0, dense)
        steps.append(
            Gradients(1.0, (torch.randn(dense) * sizes).requires_grad_(), touched, values.requires_grad_())
        )

    def compute(backend, weights, steps):
        adam = backend.adam(weights, config, AdamSettings(**ADAM_OPTIONS[options]))
        for step, (loss, dense, rows, values) in enumerate(steps):
            assert adam.apply(Gradients(loss, dense.detach(), rows, values.detach()), 0.01, step)
        return weights, state_of(adam)

    agree(compute, weights, steps)


@pytest.mark.parametrize(
    ("dim", "ffn_dim", "projects"),
    cases(
        [(1, 1, True), (1, 3, True), (5, 3, True), (16, 16, False), (50, 20, True), (64, 200, True)],
        [(10, 18, True)],
    ),
)
def test_muon(agree, dim, ffn_dim, projects):
    config = config_of("1-block", dim=dim, ffn_dim=ffn_dim, output_projection=projects)
    weights, settings = weights_of(config), AdamSettings(muon=5.0, weight_decay=0.5, clip=1.0)
    size = sum(part.numel() for part in weights.dense(config))
    steps = [(torch.randn(size) * scale).requires_grad_() for scale in (0, 1, math.nan, 1e-3)]

    def compute(backend, weights, steps):
        adam = backend.adam(weights, config, settings)
        for step, dense in enumerate(map(torch.Tensor.detach, steps)):
            gradients = Gradients(1.0, dense, dense.new_zeros(0).int(), dense.new_zeros(0, dim))
            assert adam.apply(gradients, 0.01, step) == (step != 2)
        return weights, state_of(adam)

    agree(compute, weights, steps)


@small
def test_steps_with_muon(agree):
    config = config_of("1-block", activation="gelu")
    agree(trained, *training_inputs(config, settings_of(muon=2.0), [20, 20, 9, 20, 16, 20], batch_size=3))


@pytest.mark.parametrize(("beta1", "beta2"), cases([(0.9, 0.98), (0.5, 0.5), (0.0, 0.0)], [(0.9, 0.98)]))
def test_a_lazy_row_is_where_dense_adam_has_it_whenever_it_is_touched(any_subject, beta1, beta2):
    """Late in training, where the bias corrections no longer change. Past 2^24, a float could not count."""
    config, first = config_of("1-block", items=11, blocks=0, tied_output=False), 2**24 + 1
    rows, start = 2 * (config.items + 1), weights_of(config)
    dense = torch.zeros(sum(part.numel() for part in start.dense(config)))
    touches = [torch.arange(rows)[:: step + 1].int() for step in (0, 1, 2, 4, 6, 0)]
    values = [torch.randn(len(touched), config.dim) for touched in touches]
    tables = []
    for lazy in (False, True):
        settings = AdamSettings(beta1=beta1, beta2=beta2, weight_decay=0.5, lazy=lazy)
        adam = any_subject.backend.adam(any_subject.place(start), config, settings)
        adam.row_steps.fill_(first)
        for step, own in enumerate(zip(touches, values, strict=True)):
            gradients = Gradients(1.0, *(part.to(any_subject.device) for part in (dense, *own)))
            assert adam.apply(gradients, 1e-3, first + step)
        tables.append(
            (torch.cat(adam.tables).cpu() - torch.cat(start.items.trained()), *adam.table_moments.cpu())
        )
    # Only the order of decay and moves differs: a share of rate * decay for each missed step.
    for eager, caught_up in zip(*tables, strict=True):
        assert (caught_up - eager).norm() < 4 * 1e-3 * 0.5 * eager.norm()


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize(("lengths", "dim"), [("edges", 50), ("short", 64), ("near256", 10)])
def test_steps_of_many_tiles_on_several_threads(agree, subject, lengths, dim, count):
    lengths = [max(1, length) for length in LENGTHS[lengths]]
    config = config_of("1-block", items=500, dim=dim, max_len=max(lengths), activation="gelu")

    def compute(backend, *inputs):
        with threads(count if backend is subject.backend else 1):
            return trained(backend, *inputs)

    agree(compute, *training_inputs(config, settings_of(), lengths, batch_size=len(lengths) - 1))


@pytest.mark.parametrize(
    ("precision", "loss", "variant", "muon"),
    cases(
        [
            ("bf16", "softmax", "1-block", 0),
            ("fp16", "bce", "1-block", 0),
            ("bf16", "sampled-softmax", "2-heads", 3),
        ],
        [("bf16", "bce", "1-block", 0)],
    ),
)
def test_steps_in_lower_precision(agree, subject, precision, loss, variant, muon):
    """The bound is the torch back end's rounding under autocast."""
    if precision not in subject.backend.precisions:
        pytest.skip(f"the {subject.name} back end does not train in {precision}")
    config = config_of(variant, dim=50, activation="gelu")
    objective = objective_of(loss, 30, "batch") if muon else objective_of(loss)
    lowered, full = (settings_of(objective, precision=name, muon=muon) for name in (precision, "fp32"))
    weights, _, _, *data = training_inputs(config, full, [4, 20, 1, 9, 2, 16, 11], batch_size=4)

    def compute(backend, weights, *data):
        return trained(
            backend, weights, config, lowered, *data, make=None if backend is subject.backend else Stepper
        )

    agree(
        compute,
        weights,
        *data,
        exactly=lambda backend, weights, *data: trained(backend, weights, config, full, *data),
    )


@pytest.mark.parametrize(
    ("poison", "lazy"), cases([(math.inf, False), (math.nan, True)], [(math.nan, False)])
)
def test_a_step_that_is_not_finite_changes_nothing(any_subject, poison, lazy):
    config, settings = config_of("1-block", tied_output=False), settings_of(lazy=lazy, weight_decay=0.1)
    weights, (plan, events) = weights_of(config), plan_of([3, 5, 4, 2, 6, 1], config, batch_size=2)
    events.clamp_(min=2)
    events[plan.windows.starts[2]] = 1  # read by the second step alone
    weights.items.inputs.data[1] = poison

    def outcome(plan):
        return trained(any_subject.backend, any_subject.place(weights), config, settings, plan, events)

    first = plan._replace(
        windows=plan.windows.take(slice(2)), seen=plan.seen.take(slice(2)), rates=plan.rates[:1]
    )
    expected, found = outcome(first), outcome(plan)
    assert len(found["losses"]) == 2 and found.pop("losses").isnan().tolist() == [False, True]
    # Atomics on a GPU add in any order; an update would move weights by a learning rate, 0.01.
    slack = 1e-5 if any_subject.device == "cuda" else 0
    for name, value in named(found).items():
        torch.testing.assert_close(value, named(expected)[name], rtol=0, atol=slack, equal_nan=True)


class LoneRank:
    """One rank of a team, which keeps its share's gradients and hears from no other."""

    def __init__(self, rank, size):
        self.rank, self.size = rank, size

    def add_up(self, gradients):
        self.gradients = convert(gradients, None)
        return gradients


@pytest.mark.parametrize(
    ("lengths", "size", "loss", "sharing", "sampling"),
    cases(
        [
            ("4 20 1 9 2 6 1", 3, "bce", "position", "uniform"),
            ("4 20 1 9 2 6 1", 2, "gbce", "sequence", "popularity"),
            ("4 20 1 9 2 6 1", 3, "sampled-softmax", "batch", "in-batch"),
            ("4 20 1 9 2 6 1", 2, "bpr", "position", "in-batch"),
            ("20 20 20 9", 2, "bce", "position", "uniform"),  # only the larger share is folded
            ("20 1", 4, "softmax", "position", "uniform"),
            ("1", 3, "sampled-softmax", "sequence", "uniform"),
        ],
        [("9 7 2", 2, "bce", "position", "uniform"), ("5", 2, "bce", "position", "uniform")],
    ),
)
def test_shares_of_a_team_add_up_to_the_whole(agree, subject, lengths, size, loss, sharing, sampling):
    lengths = [int(length) for length in lengths.split()]
    config = config_of("1-block", activation="gelu", tied_output=False)

    def compute(backend, weights, *data):
        ranks = size if backend is subject.backend else 1
        total, dense, tables = 0.0, 0.0, torch.zeros(2 * (config.items + 1), config.dim, dtype=torch.float64)
        for team in (LoneRank(rank, ranks) for rank in range(ranks)):
            settings = settings_of(objective_of(loss, 4, sharing, sampling), team=team)
            trained(
                backend,
                convert(weights, weights.items.inputs.dtype, weights.items.inputs.device),
                config,
                settings,
                *data,
            )
            share = team.gradients
            assert share.rows.dtype == torch.int32 and bool((share.rows.diff() > 0).all())
            total, dense = total + share.loss, dense + share.dense.double()
            tables[share.rows.long()] += share.values
        return {"loss": torch.tensor(total, dtype=torch.float64), "dense": dense, "tables": tables}

    agree(compute, weights_of(config), *plan_of(lengths, config, batch_size=8))


@pytest.mark.parametrize(
    ("variant", "dim", "longest", "precision"),
    cases(
        [(variant, 14, 70, "fp32") for variant in VARIANTS if variant not in ("0-blocks", "2-heads")]
        + [("1-block", dim, 70, "fp32") for dim in (1, 2, 15, 16, 50, 64, 65, 129)]
        + [("paper-code", 70, 70, "fp32"), ("1-block", 6, 1550, "fp32")]
        + [("default", 50, 70, "bf16"), ("pmixer-2024", 16, 70, "bf16")]
    ),
)
def test_gradients_of_one_head_on_many_tokens(agree, subject, variant, dim, longest, precision):
    """With three tokens or more for each feature, the cpu back end folds keys and values away."""
    if precision not in subject.backend.precisions:
        pytest.skip(f"the {subject.name} back end does not train in {precision}")
    lengths = [longest, 3, 1, 17, 2, 33] * (1 + dim // 42)
    narrow = {"eps": 0.5, "wiring": "pre", "final_norm": False} if dim < 3 else {}  # or norms pass nothing
    config = config_of(variant, dim=dim, heads=1, max_len=longest + 2, activation="gelu", **narrow)

    def compute(backend, weights, *data, precision=precision):
        team = LoneRank(0, 1)
        make = None if backend is subject.backend else Stepper
        trained(backend, weights, config, settings_of(precision=precision, team=team), *data, make=make)
        loss, dense, rows, values = team.gradients
        parts = dense.split([tensor.numel() for tensor in weights.dense(config)])
        if backend is subject.backend and backend.name == "cpu":
            first_qkv_bias = next(part for part in parts if len(part) == 3 * dim)
            assert dim < 4 or not first_qkv_bias[dim : 2 * dim].any(), "only the fold gives exact zeros"
        tables = values.new_zeros(2 * (config.items + 1), dim).index_copy(0, rows.long(), values)
        return {"loss": torch.tensor(loss, dtype=torch.float64), "dense": parts, "tables": tables}

    inputs = weights_of(config), *plan_of(lengths, config, batch_size=len(lengths))
    agree(compute, *inputs, exactly=lambda *inputs: compute(*inputs, precision="fp32"))


@pytest.mark.parametrize(
    ("variant", "heads", "span", "longest"),
    [
        ("1-block", 3, None, 131),
        ("pmixer-2024", 3, None, 38),
        ("1-block", 1, 20, 151),
        ("1-block", 7, None, 601),
    ],
)
def test_attention_in_bf16(agree, subject, variant, heads, span, longest):
    """Its products take features and tokens in pairs, so these come in odd numbers."""
    if "bf16" not in subject.backend.precisions:
        pytest.skip(f"the {subject.name} back end does not train in bf16")
    config = config_of(
        variant, dim=21, heads=heads, max_len=longest + 2, attention_span=span, activation="gelu"
    )

    def compute(backend, weights, *data, precision="bf16"):
        team, make = LoneRank(0, 1), None if backend is subject.backend else Stepper
        trained(backend, weights, config, settings_of(precision=precision, team=team), *data, make=make)
        return team.gradients.dense.split([tensor.numel() for tensor in weights.dense(config)])

    inputs = weights_of(config), *plan_of([longest, 3, 1, 17, 2, 32], config, batch_size=6)
    agree(compute, *inputs, exactly=lambda *inputs: compute(*inputs, precision="fp32"))


def test_a_damaged_bias_of_the_keys_stops_training(any_subject):
    config = config_of("1-block")
    weights, data = weights_of(config), plan_of([20, 20], config, batch_size=2)
    weights.blocks[0].qkv.bias.data[config.dim] = math.nan
    found = trained(any_subject.backend, any_subject.place(weights), config, settings_of(), *data)
    assert found["losses"].isnan().tolist() == [True]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("loss", "lazy"), [("bce", False), ("bce", True), ("softmax", False)])
def test_the_same_seed_and_thread_count_give_the_same_bits(any_subject, count, loss, lazy):
    if any_subject.device == "cuda":
        pytest.skip("atomics on a GPU add in any order")
    config, settings = config_of("1-block", max_len=65), settings_of(objective_of(loss), lazy=lazy, clip=0.1)
    lengths = [max(1, length) for length in LENGTHS["edges"]] * 4
    inputs = weights_of(config), config, settings, *plan_of(lengths, config, batch_size=40)
    with threads(count):
        first, *others = (trained(any_subject.backend, *any_subject.place(inputs)) for _ in range(3))
    for other in others:
        assert_identical(other, first)


@small
def test_a_run_resumes_from_another_back_ends_state(agree):
    config, settings = config_of("1-block", activation="gelu"), settings_of(lazy=True)
    weights, _, _, plan, events = training_inputs(config, settings, [4, 9, 1, 7], batch_size=2)
    earlier = Backend().stepper(weights, config, settings, events)
    earlier.run(plan)

    def compute(backend, weights, state):
        stepper = backend.stepper(weights, config, settings, events)
        stepper.adam.load_state_dict(state)
        for step in (5, 7):  # a stepper is used for many plans
            stepper.run(plan._replace(first_step=step))
        return weights

    agree(compute, weights, earlier.adam.state_dict())
