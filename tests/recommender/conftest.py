import pytest

from sasrec_fast import Recommender
from sasrec_fast.data import shop_log


@pytest.fixture(scope="session")
def quick():
    """Settings that learn something of the shop in a second."""
    sizes = {"dim": 16, "blocks": 1, "max_len": 8, "batch_size": 64, "epochs": 6, "eval_every": 3}
    return sizes | {"preset": "paper-sparse", "loss": "softmax", "lr": 0.02, "dropout": 0.1, "select": "full"}


@pytest.fixture(scope="session")
def shop():
    return shop_log(500)


@pytest.fixture(scope="session")
def model(shop, quick):
    return Recommender(**quick).fit(shop)


@pytest.fixture(scope="session")
def table():
    """Makes a log as a table, from {user: items}."""
    import pyarrow as pa

    def make(histories):
        users = [user for user, items in histories.items() for _ in items]
        return pa.table({"user": users, "item": [item for items in histories.values() for item in items]})

    return make


@pytest.fixture(scope="session")
def histories(shop):
    return {user: shop.items.texts(rows) for user, rows in zip(shop.users, shop.histories, strict=True)}
