"""Top 10 through `Recommender`, from and to the user's own ids."""

import itertools

import pytest

from sasrec_fast import Recommender


@pytest.fixture(scope="module")
def model(dense):
    """The default model, signals included. How long it has trained makes no difference to its speed."""
    return Recommender(epochs=1, refit=False).fit(dense.split)


@pytest.fixture(scope="module")
def histories(dense):
    log = dense.split.log
    return [log.items.texts(rows) for rows in itertools.islice(log.histories, 500)]


def test_one_history(case, dense, model, histories):
    unseen = model.rank(histories[0], set(model.items) - set(histories[0]))
    found = [score for _, score in model.recommend(histories[0], exclude_seen=True)]
    assert found == pytest.approx([score for _, score in unseen[:10]], abs=1e-4)

    def each_user():
        for history in histories:
            model.recommend(history)

    facts = {"data": dense, "scale": 1 / len(histories), "at_most": 0.3e-3}
    case.time("top 10 for one history, mean over users", each_user, warmup=1, **facts)


def test_all_users(case, dense, model, histories):
    log = dense.split.log
    table = model.recommend_all(log).to_arrow()
    assert len(table) == 10 * len(log.users)
    assert table["score"][:10].to_pylist() == pytest.approx(
        [s for _, s in model.recommend(histories[0])], abs=1e-4
    )
    case.time("top 10 for all users, as a table", lambda: model.recommend_all(log).to_arrow(), data=dense)


def test_all_users_to_a_file(case, dense, model, tmp_path):
    def write():
        model.recommend_all(dense.split.log).write(tmp_path / "lists.csv")

    write()
    assert (tmp_path / "lists.csv").read_text().count("\n") == 1 + 10 * len(dense.split.log.users)
    case.time("top 10 for all users, written as CSV", write, rounds=3, data=dense)
