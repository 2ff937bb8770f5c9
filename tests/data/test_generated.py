import subprocess
import sys

import numpy as np
import pytest

from sasrec_fast.data import Shape, generate, generated_like, leave_one_out, read_log, shop_log, write_csv
from sasrec_fast.errors import InputError


@pytest.mark.parametrize(
    "shape",
    [
        Shape(200, 300, 3000),
        Shape(50, 900, 1000, repeats=True),
        Shape(10, 12, 120),
        Shape(1, 5, 5),
        Shape(9, 7, 27),
    ],
)
def test_sizes_are_exact(shape):
    histories = generate(shape).histories
    assert (len(histories), histories.events) == (shape.users, shape.events)
    assert histories.item_counts(shape.items)[1:].min() > 0
    assert histories.lengths.min() >= shape.shortest
    assert shape.repeats or histories.repeat_share() == 0


@pytest.mark.parametrize(("name", "file"), [("ml-1m", "ml-1m.txt.gz"), ("games", "games.txt.gz")])
def test_lengths_follow_the_real_logs(name, file, real_file):
    real, made = read_log(real_file(f"data/{file}")), generated_like(name)
    assert made.counts("") == real.counts("")
    quantiles = [np.quantile(log.histories.lengths, [0.25, 0.5, 0.75, 0.9]) for log in (made, real)]
    assert quantiles[0] == pytest.approx(quantiles[1], rel=0.25)


@pytest.mark.parametrize(
    "make", [lambda seed: shop_log(2000, seed), lambda seed: generate(Shape(2000, 400, 30_000), seed)]
)
def test_seeded_labelled_and_learnable(make):
    log = make(0)
    assert log.report.generated and log.fingerprint == make(0).fingerprint != make(1).fingerprint
    split = leave_one_out(log)
    follows = np.zeros((len(log.items) + 1,) * 2)
    np.add.at(follows, (split.train.items[:-1], split.train.items[1:]), 1)
    by_last_item = follows.argmax(axis=1)[split.test.inputs.tail(1).items] == split.test.targets
    by_popularity = follows.sum(axis=0).argmax() == split.test.targets
    assert by_last_item.mean() > 0.15 > 4 * by_popularity.mean()


def test_the_shop_sells_what_the_demo_asks_for():
    assert shop_log(10).items.rows(["laptop", "mouse", "printer"]).all()


def test_csv_gives_the_same_log_back(tmp_path):
    for log in (generated_like("large", 1e-4), shop_log(300), read_log({"user": ["a,b"], "item": ['"c"']})):
        write_csv(log, tmp_path / "log.csv")
        assert read_log(tmp_path / "log.csv").fingerprint == log.fingerprint


def test_an_impossible_shape_is_refused():
    with pytest.raises(InputError, match="cannot have 100"):
        generate(Shape(users=2, items=5, events=100))


def test_generating_needs_neither_pyarrow_nor_torch():
    code = "import sys, sasrec_fast.data as d; d.generated_like('games', .01); print(*sys.modules)"
    assert not {"pyarrow", "torch"} & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )
