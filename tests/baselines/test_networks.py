"""Each quick formulation against the plain one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from sasrec_fast.baselines import LEARNERS, TunedLearner, shared_samples
from sasrec_fast.baselines.caser import Caser
from sasrec_fast.baselines.gru import GruNetwork
from sasrec_fast.baselines.tuned import Buckets
from sasrec_fast.data import Histories
from sasrec_fast.model.learner import as_ragged
from sasrec_fast.spec.packed import Ragged
from sasrec_fast.spec.settings import Settings
from sasrec_fast.training.models import make_learner, settings_from


def baseline(model, items, users, **changes):
    return make_learner(settings_from({**LEARNERS[model].defaults, "model": model, **changes}), items, users)


def random_histories(lengths, items):
    random = np.random.default_rng(0)
    return Histories.from_lists([random.integers(1, items + 1, length) for length in lengths])


def test_caser_is_the_papers_convolutions():
    torch.manual_seed(0)
    net = Caser(20, 3, dim=6, max_len=5, horizontal=4, vertical=2).double()
    ids, users = torch.randint(21, (7, 5)), torch.randn(7, 6).double()
    image = net.items[ids][:, None]
    vertical = F.conv2d(image, net.vertical.weight.view(2, 1, 5, 1), net.vertical.bias).flatten(1)
    horizontal = [
        F.conv2d(image, layer.weight.view(4, 1, -1, 6), layer.bias).relu().amax((2, 3))
        for layer in net.horizontal
    ]
    expected = torch.cat([net.dense(torch.cat([vertical, *horizontal], 1)).relu(), users], 1)
    torch.testing.assert_close(net(ids, users), expected)


def test_caser_trains_on_every_sliding_window():
    learner = baseline("caser", 9, 3, max_len=2, targets=2)
    learner.begin(Histories.from_lists([[1, 2, 3, 4, 5], [6], [7, 8, 9]]))
    assert learner.windows.tolist() == [[2, 3, 4, 5], [1, 2, 3, 4], [0, 7, 8, 9]]
    assert learner.owners.tolist() == [0, 0, 2]


def test_caser_gives_an_unknown_user_the_mean_embedding():
    learner = baseline("caser", 9, 3, dim=4)
    vectors = learner.user_vectors(Histories.from_lists([[1, 2]] * 2), np.array([-1, 2]))
    users = learner.network.users
    torch.testing.assert_close(vectors[:, 4:8], torch.stack([users.mean(0), users[2]]))


def test_the_unrolled_gru_is_pytorchs():
    torch.manual_seed(0)
    net, histories = GruNetwork(9, 4).double(), random_histories([3, 0, 7, 1, 3], 9)
    for parameter in net.parameters():
        parameter.detach().normal_()
    states, rows, events = net(as_ragged(histories))
    expected = torch.cat([net.gru(net.items[torch.tensor(h).long(), :-1])[0] for h in histories if len(h)])
    torch.testing.assert_close(states, expected[events])
    assert rows.tolist() == histories.owners()[events].tolist()


@pytest.mark.parametrize("items", [12, 2000])
def test_a_gru4rec_step_is_adagrad_on_the_papers_loss(items):
    torch.manual_seed(0)
    learner = baseline("gru4rec", items, 1, dim=4, score_penalty=0.7)
    net = learner.network.double()
    for parameter in net.parameters():
        parameter.detach().normal_()
    learner.begin(random_histories([5], items))
    for squares in learner.squares.values():
        squares.fill_(1)  # from zero, Adagrad's first step shows only a gradient's sign
    inputs, targets, samples = torch.tensor([1, 2, 2]), torch.tensor([3, 3, 1]), torch.tensor([3, 5, 5, 9, 2])
    continues, learner.state = torch.tensor([[True], [False], [True]]), torch.randn(3, 4).double()

    state = net.gru(net.items[inputs, :-1][None], (learner.state * continues)[None])[0][0]
    candidates = torch.cat([targets, samples])
    r = F.elu(state @ net.items[candidates, :-1].T + net.items[candidates, -1], 0.5)
    s = r.masked_fill(torch.eye(3, 8, dtype=torch.bool), -torch.inf).softmax(1)
    loss = (-(s * torch.sigmoid(r.diag()[:, None] - r)).sum(1).log() + 0.7 * (s * r**2).sum(1)).mean()
    slopes = torch.autograd.grad(loss, list(net.parameters()))
    expected = [p - 0.1 * g / (1 + g**2 + 1e-6).sqrt() for p, g in zip(net.parameters(), slopes, strict=True)]

    found = learner.step(torch.cat([inputs, targets]), continues, torch.zeros(3).long(), samples, 0.1)
    assert found == pytest.approx(loss.item())
    torch.testing.assert_close(list(net.parameters()), expected)
    torch.testing.assert_close(learner.state, state)


def test_gru4rec_lanes_hold_every_transition_in_order():
    learner = baseline("gru4rec", 12, 4, batch_size=2)
    learner.begin(Histories.from_lists([[1, 2, 3, 4], [5], [6, 7], [8, 9, 10, 11]]))
    assert learner.plan_epoch(np.random.default_rng(0)) == 4
    inputs, targets = learner.pairs.chunk(2, 1)
    assert set(inputs.flatten().tolist()) == {1, 2, 3, 6, 8, 9, 10} and (targets == inputs + 1).all()
    assert torch.equal(learner.continues[1:, :, 0], inputs[1:] == targets[:-1])


def test_gru4rec_samples_by_the_root_of_popularity():
    learner = baseline("gru4rec", 3, 1)
    learner.begin(Histories.from_lists([[1] * 9 + [3]]))
    pool = learner.samples.pool
    assert (torch.bincount(pool) / len(pool)).tolist() == pytest.approx([0, 0.75, 0, 0.25])


def plain_softmax(learner, states, table, targets, samples, seen):
    """Cross-entropy over the batch's targets and the samples. The table's last column is a bias."""
    scores = F.normalize(states) @ F.normalize(table[:, :-1]).T / 0.3 + table[:, -1]
    scores, loss = scores + learner.samples.corrections, 0
    for row, (own, known) in enumerate(zip(targets.tolist(), seen, strict=True)):
        own = [item for item in own if item]
        candidates = {*targets.flatten().tolist(), *samples.tolist()} - {0, *known} | set(own)
        loss += scores[row, sorted(candidates)].logsumexp(0) - scores[row, own].mean()
    return loss / len(targets)


SOFTMAX = {"loss": "sampled-softmax", "scores": "cosine", "temperature": 0.3, "dim": 4, "dropout": 0.0}
FEW = [[1, 2, 3, 4], [5, 3], [6, 7, 2, 8, 9]]


@pytest.mark.parametrize("seen", ["kept", "flagged", "listed"])
def test_casers_softmax_is_the_plain_one(seen, monkeypatch):
    monkeypatch.setattr(shared_samples, "_MOST_SEEN_FLAGS", 0 if seen == "listed" else 99)
    learner = baseline("caser", 10, 3, **SOFTMAX, max_len=2, targets=3, unseen_negatives=seen != "kept")
    learner.begin(Histories.from_lists(FEW))
    learner.plan_epoch(np.random.default_rng(0))
    net, samples, batch = learner.network, torch.tensor([3, 5, 5, 9]), learner.examples.long()
    learner.samples.draw = lambda: samples
    known = [FEW[user] * (seen != "kept") for user in batch[:, 0]]
    table = torch.cat([net.output, net.output_bias[:, None]], 1)
    plain = plain_softmax(
        learner, net(batch[:, 1:3], net.users[batch[:, 0]]), table, batch[:, 3:], samples, known
    )
    found, expected = (
        [loss, *torch.autograd.grad(loss, list(net.parameters()))] for loss in (learner.step_loss(0), plain)
    )
    torch.testing.assert_close(found, expected)


def test_a_gru4rec_step_with_a_softmax_is_adagrad_on_the_plain_one():
    learner = baseline("gru4rec", 10, 3, **SOFTMAX, unseen_negatives=True)
    learner.begin(Histories.from_lists(FEW))
    for squares in learner.squares.values():
        squares.fill_(1)
    inputs, targets, samples = torch.tensor([1, 5, 7]), torch.tensor([2, 3, 2]), torch.tensor([3, 5, 5, 9])
    net, learner.state = learner.network, torch.randn(3, 4)
    states = net.gru(net.items[inputs, :-1][None], learner.state[None])[0][0]
    loss = plain_softmax(learner, states, net.items, targets[:, None], samples, FEW)
    slopes = torch.autograd.grad(loss, list(net.parameters()))
    expected = [p - 0.1 * g / (1 + g**2 + 1e-6).sqrt() for p, g in zip(net.parameters(), slopes, strict=True)]

    found = learner.step(torch.cat([inputs, targets]), torch.ones(3, 1), torch.arange(3), samples, 0.1)
    assert found == pytest.approx(loss.item())
    torch.testing.assert_close(list(net.parameters()), expected)


def test_the_correction_is_an_items_chance_of_being_a_candidate():
    learner = baseline("gru4rec", 3, 1, **SOFTMAX, negatives=2, batch_size=1)
    learner.begin(Histories.from_lists([[1] * 9 + [3]]))
    chances = (-learner.samples.corrections[[1, 3]]).exp()
    assert chances.tolist() == pytest.approx([1 - 0.25**2 * 0.1, 1 - 0.75**2 * 0.9])


def test_padded_starts_make_each_event_a_target_of_caser():
    learner = baseline("caser", 9, 2, max_len=2, targets=1, padded_starts=True)
    learner.begin(Histories.from_lists([[1, 2, 3, 4], [6]]))
    assert learner.windows.tolist() == [[2, 3, 4], [1, 2, 3], [0, 1, 2]]


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"wiring": "pre", "heads": 2, "activation": "gelu", "position_order": "reversed", "scores": "cosine"},
        {"wiring": "post", "positions": "sinusoidal", "output_projection": False, "embedding_norm": True},
        {"positions": "rotary"},
        # Too rare to drop anything, but it takes the route that dropout takes.
        {"heads": 2, "dropout": 1e-9},
        {"wiring": "pre", "dropout": 1e-9},
        {"attention_span": 20},
        {"attention_span": 20, "heads": 2, "dropout": 1e-9},
    ],
)
def test_tuned_sasrec_is_the_reference(variant):
    settings = Settings(model="reference", dim=8, max_len=90, dropout=0).changed(**variant)
    reference, tuned = make_learner(settings, 30, 0), TunedLearner(settings, 30, 0)
    for name, parameter in reference.network.named_parameters():
        if name.endswith("bias"):  # which start at zero
            parameter.data.normal_(0, 0.2)
    tuned.network.load_state_dict(reference.network.state_dict())
    histories = random_histories([2, 90, 1, 40, 3, 3, 88, 5, 37], 30)
    inputs = as_ragged(histories)
    assert len(Buckets.of(inputs.lengths).shapes) > 1
    found, rows, events = tuned.states(inputs)
    expected, expected_rows, _ = reference.states(inputs)
    torch.testing.assert_close(found, expected[events])
    assert torch.equal(rows, expected_rows[events]) and len(events.unique()) == histories.events

    uncut = random_histories([0, 200, 4], 30)
    torch.testing.assert_close(tuned.user_vectors(uncut), reference.user_vectors(uncut))


def test_buckets_hold_each_event_once():
    lengths = Ragged.from_offsets([], np.cumsum([0, 1, 200, 200, 3, 50, 1, 1, 199])).lengths
    buckets = Buckets.of(lengths)
    assert sum(count * width for count, width in buckets.shapes) == len(buckets.rows) < 1.3 * lengths.sum()
    assert torch.equal(torch.bincount(buckets.rows[buckets.places < lengths[buckets.rows]]), lengths)
