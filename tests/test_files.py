import errno
import os

import pytest

from sasrec_fast.disk import atomic as files


def listing(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["exchange", "two renames", "in place"])
def folder(request, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    (folder / "notes").mkdir(parents=True)
    for name in ("a", "stale", "notes/a"):
        (folder / name).write_text("old")
    if request.param == "two renames":
        monkeypatch.setattr(files.sys, "platform", "other")
    if request.param == "in place":
        monkeypatch.chdir(folder)
    return folder


def test_a_folder_is_replaced_but_for_the_users_own_files(folder):
    with files.replacing_folder(folder, ["a", "stale"], last="a") as draft:
        (draft / "a").write_text("new")
    assert listing(folder.parent) == {"model/a": "new", "model/notes/a": "old"}
    assert os.path.isdir(os.getcwd())


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_changes_nothing(folder, failure):
    before = listing(folder.parent)
    with pytest.raises(type(failure)), files.replacing_folder(folder, ["a"], last="a") as draft:
        (draft / "a").write_text("half")
        raise failure
    with pytest.raises(type(failure)) as caught, files.replacing_file(folder / "a") as draft:
        draft.write_text("half")
        raise failure
    assert listing(folder.parent) == before
    assert isinstance(failure, KeyboardInterrupt) or caught.value.filename == str(folder / "a")


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with files.replacing_file(tmp_path / "link") as draft:
        draft.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with files.replacing_file("~/a") as draft:
        draft.write_text("new")
    assert listing(tmp_path) == {"home/a": "new"}
