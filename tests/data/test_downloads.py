import hashlib
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from sasrec_fast.data import ReadOptions, downloads, read_items, read_log
from sasrec_fast.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:downloading")


@pytest.fixture(params=downloads.DOWNLOADS)
def served(request, tmp_path, monkeypatch):
    """A name whose archive, made up but laid out as the real one, is on a loopback server."""
    name, archive = request.param, tmp_path / f"{request.param}.zip"
    real, between = downloads.DOWNLOADS[name], "::" if name == "ml-1m" else "\t"
    rows = [(user, item, 4, 978300760 - item) for user in range(1, 6) for item in range(1, 6)] + [
        (1, 9, 4, 978300760)
    ]
    films = (
        "1::Café, Le (1995)::Comedy|Drama\n" if name == "ml-1m" else "1|Café, Le (1995)|01-Jan-1995||x|0|1\n"
    )
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(real.events, "".join(between.join(map(str, row)) + "\n" for row in rows))
        file.writestr(real.items, films.encode("latin-1"))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        local = replace(real, url=url, md5=hashlib.md5(archive.read_bytes()).hexdigest())
        monkeypatch.setattr(downloads, "DOWNLOADS", {name: local})
        monkeypatch.setenv(downloads.CACHE_SETTING, str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield name, archive
        server.shutdown()


def test_a_name_is_fetched_once_and_prepared_as_in_the_paper(served, by_user):
    name, archive = served
    assert by_user(read_log(name)) == {str(user): list("54321") for user in range(1, 6)}
    archive.unlink()
    assert "9" in read_log(name, ReadOptions(min_item_events=1)).items
    assert read_items(name).titles == {"1": "Café, Le (1995)"}


def test_a_damaged_cache_is_fetched_again(served, write):
    name, archive = served
    cached = write("half a download", f"cache/{archive.name}")
    read_log(name)
    assert cached.read_bytes() == archive.read_bytes()


def test_a_wrong_or_missing_archive_keeps_nothing(served, tmp_path):
    name, archive = served
    archive.write_bytes(b"something else")
    with pytest.raises(InputError, match="MD5"):
        read_log(name)
    archive.unlink()
    with pytest.raises(InputError, match=r"(?s)404.*save it as"):
        read_log(name)
    assert not (tmp_path / "cache").exists()
