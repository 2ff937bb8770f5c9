import errno
import os
import shutil
from pathlib import Path

import pytest

from sasrec_fast.disk import atomic as files


def listing(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(params=["exchange", "two renames", "in place", "in an image", "bind mount"])
def folder(request, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    (folder / "notes").mkdir(parents=True)
    for name in ("a", "stale", "notes/a"):
        (folder / name).write_text("old")
    if request.param == "two renames":
        monkeypatch.setattr(files.sys, "platform", "other")
    if request.param == "in place":
        monkeypatch.chdir(folder)
    if request.param in ("in an image", "bind mount"):
        monkeypatch.setattr(files.sys, "platform", "other")
        monkeypatch.setattr(os, "rename", refusing(os.rename, folder, request.param == "bind mount"))
    return folder


def refusing(rename, folder, mounted):
    """overlayfs moves no folder of its image. A mount stays too, and no file moves into it."""

    def checked(source, target):
        if Path(source) == folder:
            raise OSError(errno.EBUSY if mounted else errno.EXDEV, "cannot be moved")
        if mounted and (folder in Path(source).parents) != (folder in Path(target).parents):
            raise OSError(errno.EXDEV, "another mount")
        rename(source, target)

    return checked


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


def test_the_next_write_removes_what_a_kill_left(folder, tmp_path_factory):
    killed = tmp_path_factory.mktemp("killed")
    with (
        pytest.raises(KeyboardInterrupt),
        files.replacing_folder(folder, ["a"], last="a") as draft,
        files.replacing_file(folder.parent / "list") as file,
    ):
        (draft / "a").write_text("half")
        file.write_text("half")
        shutil.copytree(folder.parent, killed, dirs_exist_ok=True)
        raise KeyboardInterrupt
    shutil.copytree(killed, folder.parent, dirs_exist_ok=True)
    assert len(list(folder.parent.rglob("*.draft"))) == 2
    with files.replacing_folder(folder, ["a", "stale"], last="a") as draft:
        (draft / "a").write_text("new")
    with files.replacing_file(folder.parent / "list") as file:
        file.write_text("new")
    assert listing(folder.parent) == {"model/a": "new", "model/notes/a": "old", "list": "new"}
    assert not list(folder.parent.rglob(".*"))


def test_a_living_writers_draft_is_left_alone(tmp_path):
    with files.replacing_file(tmp_path / "a") as slow:
        slow.write_text("slow")
        with files.replacing_file(tmp_path / "a") as quick:
            quick.write_text("quick")
    assert listing(tmp_path) == {"a": "slow"}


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
