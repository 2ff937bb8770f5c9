import pytest

from sasrec_fast.data import Histories, Ids, Log, Shape, generate, leave_one_out, shop_log
from sasrec_fast.training import presets
from sasrec_fast.training.models import learner_class
from sasrec_fast.training.presets import resolve


@pytest.fixture(scope="module")
def split():
    return leave_one_out(shop_log(100))


@pytest.mark.parametrize(
    ("name", "max_len", "dropout"), [("paper-dense", 200, 0.2), ("paper-sparse", 50, 0.5)]
)
def test_the_papers_settings(split, name, max_len, dropout):
    paper = {"dim": 50, "blocks": 2, "heads": 1, "lr": 1e-3, "batch_size": 128, "loss": "bce", "negatives": 1}
    paper |= {
        "max_len": max_len,
        "dropout": dropout,
        "sharing": "position",
        "select": "sampled",
        "windows": False,
    }
    assert paper.items() <= resolve(split, name).to_dict().items()


@pytest.mark.parametrize("name", presets.PRESET_NAMES)
def test_overrides_win_and_the_rest_still_fits(split, name):
    settings = resolve(split, name, dim=12, loss="bce", epochs=3)
    assert (settings.dim, settings.epochs, settings.negatives, settings.preset) == (12, 3, 1, name)
    assert (settings.select == "sampled") == name.startswith("paper")


def test_the_rest_follows_an_override(split):
    assert resolve(split, "paper-dense", loss="sampled-softmax").negatives > 100
    assert (resolve(split).loss, resolve(split, negatives=8).loss) == ("softmax", "sampled-softmax")
    assert resolve(split, "paper-dense", epochs=4).eval_every == 1
    assert resolve(split, "paper-dense", patience=2).eval_every == 2
    assert resolve(split, "paper-dense", epochs=4, eval_every=0).eval_every == 0


@pytest.mark.parametrize(
    ("preset", "overrides", "scores", "cold"),
    [
        ("best-sparse", {}, "cosine", True),
        ("best-sparse", {"scores": "dot"}, "dot", False),
        ("best-sparse", {"loss": "bce"}, "dot", False),
        ("best-sparse", {"loss": "softmax"}, "cosine", True),
        ("paper-dense", {"scores": "cosine"}, "cosine", True),
        ("paper-dense", {"scores": "cosine", "temperature": 1.0}, "cosine", False),
    ],
)
def test_the_temperature_follows_the_scores(split, preset, overrides, scores, cold):
    settings = resolve(split, preset, **overrides)
    assert (settings.scores, settings.temperature < 1) == (scores, cold)


@pytest.mark.parametrize("users", [50, 500, 20_000, 1_000_000])
@pytest.mark.parametrize("length", [5, 100])
def test_auto_takes_enough_steps_and_bounds_its_work(users, length):
    chosen = presets.auto(presets.LogShape(users, 5000, users * length, 0.0))
    windows = users * max(1, length // chosen["max_len"])
    assert chosen["epochs"] * windows / chosen["batch_size"] >= 550
    loss_flops = 6 * chosen["dim"] * chosen["negatives"] * users * length
    assert chosen["epochs"] == 2 or chosen["epochs"] * loss_flops <= 10e12


def test_auto_is_lazy_where_a_step_touches_little_of_a_large_table():
    assert presets.auto(presets.LogShape(500_000, 99_000, 1_700_000, 0.0))["lazy_adam"]
    assert "lazy_adam" not in presets.auto(presets.LogShape(500_000, 10_000, 5_000_000, 0.0))


def test_a_higher_rate_is_for_adam_alone(split):
    usual, high, low = (resolve(split, "best-dense", **own) for own in ({}, {"lr": 0.02}, {"lr": 1e-4}))
    assert high.lr * high.muon == pytest.approx(usual.lr * usual.muon) and low.muon == usual.muon > 0
    assert resolve(split, "best-dense", lr=0.02, muon=3.0).muon == 3


@pytest.mark.parametrize("name", ["paper-dense", "paper-sparse"])
def test_the_papers_presets_keep_adam_and_random_weights(split, name):
    assert (resolve(split, name).muon, resolve(split, name).init) == (0, "xavier")


def test_a_first_event_cannot_repeat_so_does_not_dilute_the_share():
    lists = [[1, 1, 3, 4]] * 3 + [[1, 2, 3, 4]] * 17 + [[5]] * 30
    log = Log(Histories.from_lists(lists), Ids.numbered(len(lists), first=0), Ids.numbered(9))
    assert presets.LogShape.of(leave_one_out(log)) == (20, 9, 20, 0.15, 0)
    assert not resolve(leave_one_out(log)).exclude_seen


def test_a_baseline_keeps_its_own_papers_settings(split):
    assert (
        learner_class("caser").defaults.items()
        <= resolve(split, "best-dense", model="caser").to_dict().items()
    )


def test_seen_items_follow_the_training_events_alone():
    def settings(history, **overrides):
        log = Log(Histories.from_lists([history]), Ids(["u"], first=0), Ids.numbered(9))
        found = resolve(leave_one_out(log), **overrides)
        return found.exclude_seen, found.unseen_negatives

    assert settings([1, 2, 3, 1, 1]) == (True, True)
    assert settings([1, 2, 1, 4, 5]) == (False, False)
    assert settings([1, 2, 1, 4, 5], exclude_seen=True) == (True, True)


def test_a_large_log_gets_lazy_adam_and_a_sample(split):
    large = leave_one_out(generate(Shape(users=40_000, items=100_000, events=200_000)))
    assert resolve(large).lazy_adam and 0 < resolve(large).validation_users < 40_000
    assert not resolve(large, loss="softmax").lazy_adam
    assert not resolve(split).lazy_adam and not resolve(split).validation_users
