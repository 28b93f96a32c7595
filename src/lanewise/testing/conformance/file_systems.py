"""What `lw.files`, `lw.save` and `lw.load` promise, on any file system that can be written."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise import files
from lanewise.plugin_api import errors

_DATA = np.random.default_rng(0).bytes(100_000)
_ON_A_FILE = [files.open_random_access, files.map_file, files.size, files.delete_file]
_ON_A_DIRECTORY = [files.children, files.delete_directory]
_CREATING = [files.open_writable, files.open_appendable]
_MOVING = [files.copy, files.rename]

_Call = Callable[..., object]


def _write(uri: str, data: bytes = b"old") -> str:
    with files.open_writable(uri) as file:
        file.append(data)
    return uri


def _read(uri: str) -> bytes:
    with files.open_random_access(uri) as file:
        return file.read()


def _directory(uri: str) -> str:
    files.create_directory(uri)
    return uri


class FileSystemConformance:
    """Give a subclass the fixture `root`: the URI of an empty directory, with no last slash."""

    implicit_directories = False
    """Whether a file can be written where its directory does not exist."""

    @pytest.mark.parametrize("size", [0, 1, len(_DATA)])
    def test_written_bytes_come_back(self, root: str, size: int) -> None:
        uri = _write(f"{root}/a", _DATA[:size])
        assert (_read(uri), files.size(uri)) == (_DATA[:size], size)
        assert not files.stat(uri).is_directory

    @pytest.mark.parametrize("name", ["a b", "é€", "a*[b]?", "a#b+c&d=e", "{0}'\""])
    def test_a_name_is_only_text(self, root: str, name: str) -> None:
        _write(f"{root}/ab", b"neighbour")
        with files.open_replacement(f"{root}/{name}") as file:
            file.append(b"mine")
        assert files.children(root) == sorted(["ab", name])
        files.rename(f"{root}/{name}", f"{root}/{name}{name}")
        assert _read(f"{root}/{name}{name}") == b"mine"
        files.delete_file(f"{root}/{name}{name}")
        assert (files.children(root), _read(f"{root}/ab")) == (["ab"], b"neighbour")

    def test_ranges_from_many_threads(self, root: str) -> None:
        starts = range(0, len(_DATA) - 5000, 4001)
        with (
            files.open_random_access(_write(f"{root}/a", _DATA)) as file,
            ThreadPoolExecutor(4) as pool,
        ):
            found = list(pool.map(lambda start: file.read(start, 5000), starts))
        assert found == [_DATA[start : start + 5000] for start in starts]

    @pytest.mark.parametrize(("offset", "left"), [(1, b"ld"), (3, b""), (9, b"")])
    def test_a_short_read_fails_with_its_bytes(self, root: str, offset: int, left: bytes) -> None:
        with files.open_random_access(_write(f"{root}/a")) as file:
            assert file.read(offset, 0) == b""
            with pytest.raises(errors.OutOfRangeError) as caught:
                file.read(offset, 3)
        assert isinstance(caught.value, errors.EndOfFileError)
        assert caught.value.data == left

    def test_writing_truncates(self, root: str) -> None:
        uri = _write(f"{root}/a", _DATA)
        assert _read(uri) == _DATA
        assert _read(_write(uri, b"new")) == b"new"
        files.open_writable(uri).close()
        assert _read(uri) == b""

    def test_appending_creates_and_keeps(self, root: str) -> None:
        for before, more in [(0, b"old"), (3, b""), (3, b"new")]:
            with files.open_appendable(f"{root}/a") as file:
                assert file.tell() == before
                file.append(more)
                assert file.tell() == before + len(more)
        assert (_read(f"{root}/a"), files.children(root)) == (b"oldnew", ["a"])

    def test_flushes_repeat_nothing(self, root: str) -> None:
        with files.open_writable(f"{root}/a") as file:
            for step in (file.flush, file.sync, file.flush):
                file.append(b"ab")
                step()
                step()
        assert _read(f"{root}/a") == b"ababab"

    def test_a_closed_file_refuses(self, root: str) -> None:
        writer, reader = (
            files.open_writable(f"{root}/a"),
            files.open_random_access(_write(f"{root}/b")),
        )
        for file in (writer, reader, writer, reader):
            file.close()
        for call in (reader.read, writer.flush, lambda: writer.append(b"x")):
            with pytest.raises(errors.FailedPreconditionError, match="is closed"):
                call()

    def test_regions(self, root: str) -> None:
        with files.map_file(_write(f"{root}/a", _DATA)) as region:
            view = region.data
            assert (len(region), view.readonly) == (len(_DATA), True)
        assert view == _DATA
        with pytest.raises(errors.InvalidArgumentError, match="empty"):
            files.map_file(_write(f"{root}/b", b""))

    def test_a_replacement_is_all_or_nothing(self, root: str) -> None:
        uri = _write(f"{root}/a")
        with pytest.raises(KeyboardInterrupt), files.open_replacement(uri) as file:  # noqa: PT012
            file.append(_DATA)
            file.sync()
            assert _read(uri) == b"old"
            raise KeyboardInterrupt
        assert (_read(uri), files.children(root)) == (b"old", ["a"])
        with files.open_replacement(uri) as file:
            file.append(_DATA)
        assert (_read(uri), files.children(root)) == (_DATA, ["a"])

    @pytest.mark.parametrize("call", [*_ON_A_FILE, *_ON_A_DIRECTORY, files.stat])
    def test_a_missing_path(self, root: str, call: _Call) -> None:
        for name in ("absent", "absent/a"):
            with pytest.raises(errors.MissingFileError, match=name):
                call(f"{root}/{name}")

    @pytest.mark.parametrize("call", [*_CREATING, files.create_directory])
    def test_a_missing_parent(self, root: str, call: _Call) -> None:
        if self.implicit_directories:
            getattr(call(f"{root}/absent/a"), "close", str)()
            assert files.children(f"{root}/absent") == ["a"]
        else:
            with pytest.raises(errors.MissingFileError, match="absent"):
                call(f"{root}/absent/a")

    @pytest.mark.parametrize("call", [*_ON_A_FILE, *_CREATING, files.create_directory])
    def test_a_file_as_a_parent(self, root: str, call: _Call) -> None:
        if self.implicit_directories:
            pytest.skip("a name may be both a file's and a prefix of others")
        with pytest.raises(errors.FailedPreconditionError):
            call(f"{_write(f'{root}/a')}/b")

    @pytest.mark.parametrize("call", [*_ON_A_FILE, *_CREATING])
    def test_a_directory_as_a_file(self, root: str, call: _Call) -> None:
        with pytest.raises(errors.FailedPreconditionError, match="is a directory"):
            call(_directory(f"{root}/d"))
        assert files.is_directory(f"{root}/d")

    @pytest.mark.parametrize("call", _ON_A_DIRECTORY)
    def test_a_file_as_a_directory(self, root: str, call: _Call) -> None:
        with pytest.raises(errors.FailedPreconditionError, match="is a file"):
            call(_write(f"{root}/a"))
        assert _read(f"{root}/a") == b"old"

    def test_directories(self, root: str) -> None:
        for _ in range(2):
            files.create_directory(f"{root}/d/e", parents=True)
        for taken in (f"{root}/d/e", _write(f"{root}/d/a")):
            with pytest.raises(errors.AlreadyExistsError):
                files.create_directory(taken)
        assert files.children(f"{root}/d") == files.children(f"{root}/d/") == ["a", "e"]
        assert files.children(f"{root}/d/e") == []
        with pytest.raises(errors.FailedPreconditionError, match="not empty"):
            files.delete_directory(f"{root}/d")
        files.delete_directory(f"{root}/d/e")
        assert files.exists([f"{root}/d", f"{root}/d/a", f"{root}/d/e"]) == [True, True, False]

    def test_recursive_delete(self, root: str) -> None:
        files.create_directory(f"{root}/d/e/empty", parents=True)
        for name in ("d/a", "d/e/b", "dd"):
            _write(f"{root}/{name}")
        files.delete_recursively(f"{root}/d")
        assert files.children(root) == ["dd"]
        with pytest.raises(errors.MissingFileError) as caught:
            files.delete_recursively(f"{root}/d")
        assert (caught.value.undeleted_files, caught.value.undeleted_directories) == (0, 1)

    def test_glob(self, root: str) -> None:
        _directory(f"{root}/d")
        for name in ("a.npy", "b.npy", "b.txt", "d/a.npy"):
            _write(f"{root}/{name}")
        for pattern, names in {
            "*.npy": ["a.npy", "b.npy"],
            "*/a.npy": ["d/a.npy"],
            "[b-d]*": ["b.npy", "b.txt", "d"],
            "?.txt": ["b.txt"],
            "b.txt": ["b.txt"],
            "absent/*": [],
        }.items():
            assert files.glob(f"{root}/{pattern}") == [f"{root}/{name}" for name in names]

    @pytest.mark.parametrize("move", _MOVING)
    def test_a_move_overwrites(self, root: str, move: _Call) -> None:
        source, target = _write(f"{root}/a", _DATA), _write(f"{root}/b")
        move(source, source)
        move(source, target)
        assert (_read(target), files.exists(source)) == (_DATA, move is files.copy)

    @pytest.mark.parametrize("move", _MOVING)
    def test_a_failed_move_changes_nothing(self, root: str, move: _Call) -> None:
        file, directory = _write(f"{root}/a"), _directory(f"{root}/d")
        with pytest.raises(errors.MissingFileError):
            move(f"{root}/absent", file)
        for source, target in [(file, directory), (directory, file)]:
            with pytest.raises(errors.FailedPreconditionError):
                move(source, target)
        assert (_read(file), files.children(directory)) == (b"old", [])

    @pytest.mark.parametrize("suffix", ["safetensors", "npz"])
    def test_checkpoints(self, root: str, suffix: str) -> None:
        for step in range(2):
            weights = np.arange(5000.0) + step
            lw.save(f"{root}/a.{suffix}", {"weights": weights, "step": step})
            loaded = lw.load(f"{root}/a.{suffix}", "cpu")
            assert np.array_equal(loaded["weights"].numpy(), weights)
            assert int(loaded["step"]) == step
