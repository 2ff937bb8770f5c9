import numpy as np
import pytest

from sasrec_fast import InputError
from sasrec_fast.evaluation.significance import paired


def test_students_sleep_data():
    """As R's t.test(paired = TRUE) prints it."""
    first = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    second = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    assert paired(first, second, np.arange(10)) == pytest.approx(
        (-1.58, -2.45989, -0.70011, 0.002833), rel=2e-4
    )


def rejections(trials, gain, cases_a_user):
    """Each model adds its own noise, for each user and each case, to how hard the user is."""
    random, users = np.random.default_rng(0), np.repeat(np.arange(500), cases_a_user)

    def ndcg(hardness):
        ranks = np.floor(
            np.exp((hardness + random.normal(size=500))[users] + random.normal(0, 0.3, len(users)))
        )
        return (ranks < 10) / np.log2(ranks + 2)

    hardness = random.normal(3.5, 1.5, (trials, 500))
    found = [paired(ndcg(each - gain), ndcg(each), users) for each in hardness]
    assert all((each.p < 0.05) == (each.low > 0 or each.high < 0) for each in found)
    return np.mean([each.p < 0.05 for each in found])


@pytest.mark.parametrize("cases_a_user", [1, 5])
def test_noise_is_rejected_once_in_twenty(cases_a_user):
    assert rejections(1000, 0, cases_a_user) == pytest.approx(0.05, abs=3 * (0.05 * 0.95 / 1000) ** 0.5)


def test_a_planted_difference_is_found():
    assert rejections(100, 0.5, 1) > 0.95


def test_no_difference_and_too_few_users():
    values = np.array([0.0, 0.5, 1.0])
    assert paired(values, values, np.arange(3)) == (0, 0, 0, 1)
    with pytest.raises(InputError, match="two users"):
        paired(values, values[::-1], np.zeros(3, int))
