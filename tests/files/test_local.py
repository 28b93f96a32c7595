import os
import stat
from pathlib import Path

import pytest

import lanewise as lw
from lanewise import errors, files
from tests.files.helpers import read, write


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.mark.parametrize("name", ["a", "50% é", "a::b", "c:d", "~x", "x" * 255, "\udcff"])
def test_ways_to_name_a_file(tmp_path, name):
    with files.open_replacement(name) as file:
        file.append(b"data")
    path = tmp_path / name
    for spelling in (path, Path(name), f".//{name}", f"~/{name}", path.as_uri()):
        assert read(spelling) == b"data"
    assert files.glob("*") == [name]


@pytest.mark.parametrize("uri", ["", "a\0", "file://host/a", 3, b"a"])
def test_what_is_no_path(uri):
    with pytest.raises((errors.InvalidArgumentError, errors.ArgumentTypeError)):
        files.delete_recursively(uri)


def test_a_replacement_keeps_links_and_permissions():
    Path(write("real.npy", b"old")).chmod(0o640)
    Path("link.npy").symlink_to("real.npy")
    lw.save("link.npy", [1, 2])
    assert Path("link.npy").is_symlink()
    assert stat.S_IMODE(Path("real.npy").stat().st_mode) == 0o640
    assert lw.load("real.npy").numpy().tolist() == [1, 2]


def test_a_recursive_delete_follows_no_link():
    for name in ("kept", "d"):
        files.create_directory(name)
    write("kept/a", b"data")
    for link, target in {"d/link": "../kept", "d/dangling": "nowhere", "top": "kept"}.items():
        Path(link).symlink_to(target)
    files.delete_recursively("d")
    files.delete_recursively("top/")
    assert (files.children("."), read("kept/a")) == (["kept"], b"data")


def test_a_recursive_delete_goes_on_and_counts(monkeypatch):
    files.create_directory("d/e", parents=True)
    for name in ("d/a", "d/e/stuck", "d/z"):
        write(name, b"")
    unlink = Path.unlink

    def refuse_one(path):
        if path.name == "stuck":
            raise PermissionError
        unlink(path)

    monkeypatch.setattr(Path, "unlink", refuse_one)
    with pytest.raises(errors.PermissionDeniedError, match="stuck") as caught:
        files.delete_recursively("d")
    assert (caught.value.undeleted_files, caught.value.undeleted_directories) == (1, 2)
    assert files.children("d") == ["e"]


def test_a_pipe_is_refused_and_not_waited_for():
    os.mkfifo("pipe.npy")
    for call in (lw.load, lambda uri: lw.save(uri, [1])):
        with pytest.raises(errors.FileError, match="pipe or a device"):
            call("pipe.npy")


def test_a_file_that_is_cut_while_it_is_open():
    with files.open_random_access(write("a", b"0123456789")) as file:
        os.truncate("a", 4)
        with pytest.raises(errors.DataLossError, match="only 4 of the 10"):
            file.read()
        with pytest.raises(errors.FileChangedError):
            file.check_unchanged()


def test_a_full_disk():
    with pytest.raises(errors.NoSpaceError, match="cannot write /dev/full: No space left"):
        write("/dev/full", b"x")


def test_between_file_systems_a_file_is_copied_but_not_renamed():
    files.copy(write("a", b"data"), "memory://copied")
    assert read("memory://copied") == b"data"
    with pytest.raises(errors.FileError, match="different file systems"):
        files.rename("a", "memory://copied")
