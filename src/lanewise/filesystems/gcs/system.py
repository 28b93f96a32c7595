"""`gs://bucket/key`. A directory is a prefix of keys, or a marker: an empty object "name/"."""

import contextlib
import errno
from typing import Any

from lanewise.filesystems.gcs.service import Resource, Service, failures
from lanewise.filesystems.gcs.stat_cache import StatCache
from lanewise.filesystems.gcs.uploads import Appending, Upload
from lanewise.filesystems.in_memory import WholeFile, put
from lanewise.plugin_api import (
    FileStat,
    FileSystem,
    RandomAccessFile,
    WritableFile,
    environment_count,
)
from lanewise.plugin_api.errors import InvalidArgumentError


class GcsFileSystem(FileSystem):
    implicit_directories = True

    def __init__(
        self,
        scheme: str,
        *,
        stat_cache_max_age: float | None = None,
        stat_cache_max_entries: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(scheme)
        if stat_cache_max_age is None:
            stat_cache_max_age = environment_count("GCS_STAT_CACHE_MAX_AGE", 5)
        if stat_cache_max_entries is None:
            stat_cache_max_entries = environment_count("GCS_STAT_CACHE_MAX_ENTRIES", 1024)
        self._stats = StatCache(stat_cache_max_age, stat_cache_max_entries)
        self._service = Service(options)

    def translate(self, uri: str) -> str:
        bucket, _, key = uri.partition("://")[2].partition("/")
        if not bucket:
            raise InvalidArgumentError(f"{uri} names no bucket; write {self.scheme}://bucket/name")
        # A key is text, in which "//" and ".." mean nothing special.
        return f"{bucket}/{key}".rstrip("/")

    def stat(self, path: str) -> FileStat:
        return self._stats.get(path, self._stat)

    def open_random_access(self, path: str) -> RandomAccessFile:
        # A remembered generation may be gone, and then no read of it would work.
        found = self._object(path)
        if found.get("contentEncoding") == "gzip":
            # Google unpacks these as it sends them, and ignores any range.
            return WholeFile(self._service.download(path, found["generation"]))
        return _Reading(self._service, path, found)

    def open_writable(self, path: str) -> WritableFile:
        return Appending(self._service, path, self._stats.forget, truncates=True)

    def open_appendable(self, path: str) -> WritableFile:
        return Appending(self._service, path, self._stats.forget, truncates=False)

    def open_replacement(self, path: str) -> WritableFile:
        return Upload(self._service, path, self._stats.forget)

    def children(self, path: str) -> set[str]:
        return set(self._service.names_under(path)) - {""}

    def create_directory(self, path: str) -> None:
        with failures():
            self._service.gcsfs.pipe_file(f"{_not_a_bucket(path)}/", b"")

    def delete_file(self, path: str) -> None:
        try:
            self._service.delete(path)
        finally:
            self._stats.forget(path)

    def delete_directory(self, path: str) -> None:
        self._service.delete(f"{_not_a_bucket(path)}/")

    def copy(self, source: str, target: str) -> None:
        try:
            with failures():
                self._service.gcsfs.cp_file(source, target)
        finally:
            self._stats.forget(target)

    def rename(self, source: str, target: str) -> None:
        generation = self._object(source)["generation"]
        self.copy(source, target)
        try:
            # A newer generation is another writer's, and was perhaps not copied.
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                self._service.delete(source, generation)
        finally:
            self._stats.forget(source)

    def close(self) -> None:
        self._service.close()

    def _stat(self, path: str) -> FileStat:
        if "/" in path and (found := self._service.describe(path)):
            return FileStat(int(found["size"]), generation=int(found["generation"]))
        if next(self._service.names_under(path, limit=1), None) is None and "/" in path:
            raise FileNotFoundError
        return FileStat(0, is_directory=True)

    def _object(self, path: str) -> Resource:
        found = self._service.describe(path)
        if found is None:
            self._stats.forget(path)
            raise FileNotFoundError
        return found


def _not_a_bucket(path: str) -> str:
    if "/" not in path:
        raise OSError(errno.EPERM, "it is a bucket, which lanewise neither creates nor deletes")
    return path


class _Reading(RandomAccessFile):
    """Every request names the generation that was opened."""

    def __init__(self, service: Service, path: str, found: Resource) -> None:
        self._service, self._path = service, path
        self.size, self.generation = int(found["size"]), found["generation"]

    def read_into(self, offset: int, target: memoryview) -> int:
        span = range(offset, offset + len(target))
        return put(self._service.download(self._path, str(self.generation), span), target)
