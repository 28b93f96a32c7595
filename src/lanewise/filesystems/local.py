"""Paths, and `file://` URIs."""

import errno
import mmap
import os
import secrets
import stat
from pathlib import Path
from urllib.parse import unquote

from lanewise.plugin_api import FileStat, FileSystem, MemoryRegion, RandomAccessFile, WritableFile
from lanewise.plugin_api.errors import InvalidArgumentError


class LocalFileSystem(FileSystem):
    def translate(self, uri: str) -> str:
        path = uri
        if uri.lower().startswith("file://"):
            host, _, rest = uri[len("file://") :].partition("/")
            if host not in ("", "localhost"):
                raise InvalidArgumentError(f"{uri} names the host {host!r}; write file:///a/path")
            path = "/" + unquote(rest, errors="surrogateescape")
        # ".." stays, since it may follow a link. Unlike Path's, this takes "~x" as a name.
        return str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111

    def stat(self, path: str) -> FileStat:
        found = os.lstat(path)
        is_link = stat.S_ISLNK(found.st_mode)
        if is_link and Path(path).exists():
            found = Path(path).stat()
        generation = (found.st_ino, found.st_mtime_ns)
        return FileStat(found.st_size, stat.S_ISDIR(found.st_mode), generation, is_link)

    def open_random_access(self, path: str) -> RandomAccessFile:
        return _Reading(_regular(Path(path)))

    def open_writable(self, path: str) -> WritableFile:
        return _Writing(Path(path), "wb")

    def open_appendable(self, path: str) -> WritableFile:
        return _Writing(Path(path), "ab")

    def open_replacement(self, path: str) -> WritableFile:
        return _Replacing(Path(os.path.realpath(path)))

    def map(self, path: str) -> MemoryRegion:
        return _Mapping(_regular(Path(path)))

    def children(self, path: str) -> list[str]:
        return [child.name for child in Path(path).iterdir()]

    def create_directory(self, path: str) -> None:
        Path(path).mkdir()

    def delete_file(self, path: str) -> None:
        Path(path).unlink()

    def delete_directory(self, path: str) -> None:
        Path(path).rmdir()

    def rename(self, source: str, target: str) -> None:
        Path(source).replace(target)


def _regular(path: Path) -> Path:
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is a pipe or a device, and not a file")
    return path


class _Reading(RandomAccessFile):
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._opened_as = self._version()
        self.size = self._opened_as[0]

    def read_into(self, offset: int, target: memoryview) -> int:
        done = 0
        while done < len(target):
            count = os.preadv(self._file.fileno(), [target[done:]], offset + done)
            if not count:
                break
            done += count
        return done

    def map_privately(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def has_changed(self) -> bool:
        return self._version() != self._opened_as

    def close(self) -> None:
        self._file.close()

    def _version(self) -> tuple[int, int]:
        found = os.fstat(self._file.fileno())
        return found.st_size, found.st_mtime_ns


class _Writing(WritableFile):
    """Unbuffered, so that a forked child has nothing of the parent's to write at its exit."""

    def __init__(self, path: Path, mode: str) -> None:
        self._file = path.open(mode, buffering=0)

    def append(self, data: memoryview) -> int:
        done = 0
        while done < len(data):
            done += os.write(self._file.fileno(), data[done:])
        return done

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class _Replacing(_Writing):
    def __init__(self, target: Path) -> None:
        self._target = target
        self._partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        exists = target.exists()
        if exists and not os.access(_regular(target), os.W_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        super().__init__(self._partial, "xb")
        mode = target.stat().st_mode if exists else None
        if mode is not None and mode != self._partial.stat().st_mode:
            self._partial.chmod(mode)

    def flush(self) -> None:
        # A network disk may report that it is full no sooner than these two calls.
        self.sync()
        self._file.close()
        self._partial.replace(self._target)

    def close(self) -> None:
        self._partial.unlink(missing_ok=True)
        self._file.close()


class _Mapping(MemoryRegion):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        self.data.close()
