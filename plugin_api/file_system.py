"""File systems, by URI scheme. Members raise Python's own `OSError`s, and core restates them."""

import posixpath
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from lanewise.plugin_api.version import API_VERSION


class FileStat(NamedTuple):
    """What is at a path."""

    size: int
    is_directory: bool = False
    generation: Hashable | None = None
    """Changes whenever the contents do, where the file system can tell."""

    is_link: bool = False
    """The other fields then describe the link's target."""


class RandomAccessFile:
    """A file that is open for reading. Core reads from several threads at once."""

    size: int
    """As it was when the file was opened."""

    generation: Hashable | None = None
    """Set it to have reads go through the block cache."""

    def read_into(self, offset: int, target: memoryview) -> int:
        """Fill `target`, whose range lies within `size`, and return how many bytes came."""
        raise NotImplementedError

    def map_privately(self) -> Any:
        """Return a writable buffer of the whole file whose writes reach nobody else, or None.

        It outlives `close`, and is released with its last reference.
        """
        return None

    def has_changed(self) -> bool:
        """Say whether reads may have seen more than one version of the file."""
        return False

    def close(self) -> None:
        """Release the file. Core calls this once, after the last read has returned."""


class WritableFile:
    """A file that is open for writing at its end. Core makes one call at a time."""

    def append(self, data: memoryview) -> int:
        """Write bytes, and return how many: fewer than all only if there is no room."""
        raise NotImplementedError

    def flush(self) -> None:
        """Let readers see what was appended."""

    def sync(self) -> None:
        """After `flush`: make what was appended outlast a power cut."""

    def close(self) -> None:
        """Release the file, which core has flushed if it is to be kept. Core calls this once."""


class MemoryRegion:
    """A whole file in memory."""

    data: Any
    """Anything with the buffer protocol."""

    def close(self) -> None:
        """Release the memory. Core calls this once, when no view of it is left."""


class FileSystem:
    """Core makes one for each scheme at first use, and calls it from any thread.

    `stat` and `open_random_access` are required. Core has checked, by `stat`, that each path is
    of the kind that a call needs. It supplies `map` and `copy`, and either of `rename` and
    `open_replacement` from the other.
    """

    api_version: tuple[int, int] = API_VERSION

    implicit_directories = False
    """Whether a file may be written under a directory that does not exist, as in a bucket."""

    def __init__(self, scheme: str) -> None:
        """The options of `lw.files.configure` come as further keywords."""
        self.scheme = scheme

    def translate(self, uri: str) -> str:
        """Return the path that the other members get: by default, "host/a/b" for "x://host/a//b"."""
        return posixpath.normpath("/" + uri.partition("://")[2].lstrip("/")).lstrip("/")

    def stat(self, path: str) -> FileStat:
        """Describe a path, or raise `FileNotFoundError`."""
        raise NotImplementedError

    def open_random_access(self, path: str) -> RandomAccessFile:
        """Open a file for reading."""
        raise NotImplementedError

    def open_writable(self, path: str) -> WritableFile:
        """Create a file, or empty it."""
        raise NotImplementedError

    def open_appendable(self, path: str) -> WritableFile:
        """Create a file, or go to its end."""
        raise NotImplementedError

    def children(self, path: str) -> Iterable[str]:
        """Return the names in a directory."""
        raise NotImplementedError

    def create_directory(self, path: str) -> None:
        """Create one directory."""
        raise NotImplementedError

    def delete_file(self, path: str) -> None:
        """Delete a file or a link."""
        raise NotImplementedError

    def delete_directory(self, path: str) -> None:
        """Delete an empty directory."""
        raise NotImplementedError

    def open_replacement(self, path: str) -> WritableFile:
        """Open a file that takes the path's place, whole, at its one `flush`, or else never."""
        raise NotImplementedError

    def map(self, path: str) -> MemoryRegion:
        """Return a file that is not empty, as memory."""
        raise NotImplementedError

    def rename(self, source: str, target: str) -> None:
        """Move a file over whatever file is at `target`."""
        raise NotImplementedError("its file system has neither rename nor open_replacement")

    def copy(self, source: str, target: str) -> None:
        """Copy a file over whatever file is at `target`."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what it holds. Core calls this once, after the last of its files is released."""
