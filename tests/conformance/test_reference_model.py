"""The definitions against `ReferenceSASRec` and torch's own Adam, which share no maths with them.

These comparisons are in float64, where anything but rounding shows. The rest of the suite ties every back
end to the same definitions.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sasrec_fast import Batch, ReferenceSASRec, SASRec
from sasrec_fast.ops.definition.counters import step_keys
from sasrec_fast.ops.step import StepSettings
from sasrec_fast.spec.config import AdamSettings

from .cases import (
    TORCH_ONLY,
    VARIANTS,
    as_lists,
    columns_of,
    config_of,
    histories_of,
    objective_of,
    plan_of,
    randomised,
)

# `key_bias` is a logarithm kept in float32, and that rounding is the only one left where pads are attended.
TIGHT = {"masked": {"rtol": 1e-9, "atol": 1e-11}, "attended": {"rtol": 1e-6, "atol": 1e-6}}


def tolerance(config):
    return TIGHT["masked" if config.padding == "masked" else "attended"]


def twins(config):
    model = randomised(SASRec(config, backend="torch")).double()
    reference = ReferenceSASRec(config).double()
    reference.load_state_dict(model.state_dict())
    return model, reference


def left_padded(rows, width):
    return torch.tensor([[0] * (width - len(row)) + row for row in rows])


def paper_loss(reference, inputs, targets, negatives, columns=None):
    states, table = reference(inputs, columns), reference.item_vectors()
    states = F.normalize(states, dim=-1) if reference.config.scores == "cosine" else states
    positive, negative = ((states * table[ids]).sum(-1)[targets != 0] for ids in (targets, negatives))
    return F.binary_cross_entropy_with_logits(
        positive, torch.ones_like(positive)
    ) + F.binary_cross_entropy_with_logits(negative, torch.zeros_like(negative))


@pytest.mark.parametrize("variant", VARIANTS | TORCH_ONLY)
@pytest.mark.parametrize("width", [20, 13])
def test_states_and_gradients(variant, width):
    config = config_of(variant)
    model, reference = (twin.eval() for twin in twins(config))
    padded = left_padded(as_lists(histories_of([width, 0, 1, width - 1, 6], config.items)), width)
    padded[0, 5] = 0  # a hole
    upstream = torch.randn(*padded.shape, config.dim, dtype=torch.float64)
    states = [twin(padded) for twin in (model, reference)]
    assert_close(*states, **tolerance(config))
    assert_close(model.user_vectors(padded), reference.user_vectors(padded), **tolerance(config))
    gradients = [
        torch.autograd.grad(output, list(twin.parameters()), upstream, materialize_grads=True)
        for twin, output in zip((model, reference), states, strict=True)
    ]
    assert_close(*gradients, **tolerance(config))


@pytest.mark.parametrize("variant", VARIANTS | TORCH_ONLY)
def test_loss_of_a_padded_batch(variant):
    config = config_of(variant)
    model, reference = (twin.eval() for twin in twins(config))
    inputs = left_padded(as_lists(histories_of([20, 0, 1, 6], config.items)), 20)
    targets, negatives = (torch.randint(low, low + 30, inputs.shape) * (inputs != 0) for low in (1, 31))
    found = model.loss(Batch.from_padded(inputs, targets, negatives, config))
    assert_close(found, paper_loss(reference, inputs, targets, negatives), **tolerance(config))


@pytest.mark.parametrize(
    ("variant", "decay", "clip"),
    [*((variant, 0.0, 0.0) for variant in VARIANTS | TORCH_ONLY), ("untied", 0.5, 0.05)],
)
def test_ten_steps(variant, decay, clip):
    config = config_of(variant, dropout=0.0)
    model, reference = twins(config)
    plan, events = plan_of([(5 * user) % 20 + 1 for user in range(29)], config, batch_size=3)
    adam = AdamSettings(eps=1e-3, weight_decay=decay, clip=clip)  # see CALM in test_step.py
    stepper = model.backend.stepper(
        model.weights(), config, StepSettings(objective=objective_of(), adam=adam), events
    )
    groups = [
        {
            "params": [p for p in reference.parameters() if (p.ndim > 1) == matrix],
            "weight_decay": decay * matrix,
        }
        for matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(adam.beta1, adam.beta2), eps=adam.eps)

    losses = []
    for share, key, rate in zip(stepper.shares(plan), step_keys(0, 0, 10).split(1), plan.rates, strict=True):
        windows = as_lists(plan.windows.take(share.batch))
        inputs, targets = (
            left_padded([row[part] for row in windows], 20) for part in (slice(-1), slice(1, None))
        )
        batch, negatives = stepper.batch(plan, share, key), torch.zeros_like(inputs)
        negatives[inputs != 0] = batch.negatives[batch.packed.items != 0, 0].long()
        loss = paper_loss(reference, inputs, targets, negatives, columns_of(inputs, config))
        optimizer.zero_grad()
        loss.backward()
        if clip:  # not clip_grad_norm_, which adds 1e-6 to the norm
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
            assert norm > clip
            for parameter in reference.parameters():
                parameter.grad *= clip / norm
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())

    assert_close(stepper.run(plan), losses, **tolerance(config))
    assert_close(model.state_dict(), reference.state_dict(), **tolerance(config))
