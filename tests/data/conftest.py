import pytest

from sasrec_fast.data import ReadOptions, histories, log, read_log
from sasrec_fast.data.reading import coder, files, tables


@pytest.fixture(scope="session")
def by_user():
    """A log as {user id: [item id, ...]}."""
    return lambda log: {
        user: log.items.texts(items) for user, items in zip(log.users, log.histories, strict=True)
    }


@pytest.fixture
def write(tmp_path):
    def write(content, name="log.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write):
    """The log in some text or bytes."""
    return lambda content, **options: read_log(write(content), ReadOptions(**options))


@pytest.fixture
def read(load, by_user):
    return lambda content, **options: by_user(load(content, **options))


@pytest.fixture(params=["whole", "in small blocks"])
def block_sizes(request, monkeypatch):
    """Runs a test again with every kind of block so small that a tiny log crosses many of their edges."""
    if request.param != "whole":
        monkeypatch.setattr(files, "BLOCK_BYTES", 37)
        monkeypatch.setattr(coder, "_LEAST_PENDING", 2)
        monkeypatch.setattr(tables, "_BATCH_ROWS", 2)
        monkeypatch.setattr(histories, "BLOCK_EVENTS", 3)
        monkeypatch.setattr(log, "BLOCK_EVENTS", 3)
