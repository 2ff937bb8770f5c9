import gzip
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


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Points a name at a file of `tmp_path`, on a loopback server. No other name remains."""
    real = downloads.DOWNLOADS
    monkeypatch.setenv(downloads.CACHE_SETTING, str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def point(name, file, **changes):
            local = replace(real[name], url=f"http://127.0.0.1:{server.server_port}/{file.name}", **changes)
            monkeypatch.setattr(downloads, "DOWNLOADS", {name: local})

        yield point
        server.shutdown()


@pytest.fixture(params=["ml-1m", "ml-100k"])
def served(request, tmp_path, publish):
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
    publish(name, archive, checksum=f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}")
    return name, archive


@pytest.mark.parametrize(
    ("name", "copy", "counts"),
    [
        ("paper-ml-1m", "ml-1m", (999_611, 6_040, 3_416)),
        ("paper-games", "games", (287_107, 31_013, 23_715)),
        ("beauty-5core", "beauty-5core", (198_502, 22_363, 12_101)),
        ("sports-5core", "sports-5core", (296_337, 35_598, 18_357)),
    ],
)
def test_published_files_match_their_checksums(name, copy, counts, real_file, publish, tmp_path):
    (file := tmp_path / "file.txt").write_bytes(
        gzip.decompress(real_file(f"data/{copy}.txt.gz").read_bytes())
    )
    publish(name, file)
    log = read_log(name)
    assert (log.histories.events, len(log.users), len(log.items)) == counts


def test_a_prepared_file_is_read_whole_and_names_its_terms(publish, write, by_user, tmp_path):
    file = write("1 7 8 9\n2 8\n3 9 7\n", "Beauty.txt")
    publish("beauty-5core", file, checksum=f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}")
    with pytest.warns(UserWarning, match="McAuley lab's terms"):
        assert by_user(read_log("beauty-5core")) == {"1": list("789"), "2": ["8"], "3": list("97")}
    assert (tmp_path / "cache/beauty-5core.txt").exists()
    with pytest.raises(InputError, match="no titles"):
        read_items("beauty-5core")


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
