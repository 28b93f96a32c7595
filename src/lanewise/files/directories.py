"""Looking at paths, and creating and deleting them."""

import contextlib
import errno
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import overload

from lanewise.files.locations import Location, Uri
from lanewise.plugin_api import FileStat
from lanewise.plugin_api.errors import FileError, MissingFileError, NotDirectoryError

_WILDCARD = re.compile(r"[*?[]")


def stat(uri: Uri) -> FileStat:
    """Describe a file or a directory."""
    with (where := Location(uri)).doing("find"):
        return where.require()


def size(uri: Uri) -> int:
    """Return a file's size in bytes."""
    with (where := Location(uri)).doing("measure"):
        return where.require_file().size


@overload
def exists(uri: Uri) -> bool: ...
@overload
def exists(uri: list[Uri] | tuple[Uri, ...]) -> list[bool]: ...
def exists(uri: Uri | list[Uri] | tuple[Uri, ...]) -> bool | list[bool]:
    """Say whether there is something at a URI, or at each of a list."""
    if isinstance(uri, list | tuple):
        return [exists(one) for one in uri]
    return _find(Location(uri)) is not None


def is_directory(uri: Uri) -> bool:
    """Say whether there is a directory at a URI."""
    found = _find(Location(uri))
    return found is not None and found.is_directory


def children(uri: Uri) -> list[str]:
    """Return the names in a directory, sorted."""
    with (where := Location(uri)).doing("list") as system:
        where.require_directory()
        return sorted(system.children(where.path))


def glob(pattern: Uri) -> list[str]:
    """Return the URIs that match, sorted. `*`, `?` and `[...]` never match a slash."""
    where = Location(pattern)
    wildcard = _WILDCARD.search(where.text)
    if wildcard is None:
        return [where.uri] if _find(where) else []
    start = where.text.rfind("/", 0, wildcard.start()) + 1
    texts = [where.text[:start]]
    for part in filter(None, where.text[start:].split("/")):
        texts = [f"{text}{name}/" for text in texts for name in _named(where.with_text(text), part)]
    return sorted(where.with_text(text[:-1]).uri for text in texts)


def create_directory(uri: Uri, *, parents: bool = False) -> None:
    """Create a directory. With `parents`, create those above it too, and accept one that exists."""
    with (where := Location(uri)).doing("create the directory") as system:
        found = where.find()
        if found and parents:
            where.require_directory()
            return
        if found:
            raise FileExistsError
        try:
            try:
                where.require_parent()
                system.create_directory(where.path)
            except FileNotFoundError:
                if not (parents and (parent := where.parent)):
                    raise
                create_directory(parent.uri, parents=True)
                system.create_directory(where.path)
        except FileExistsError:
            # Another process may have been quicker.
            if not (parents and is_directory(uri)):
                raise


def delete_file(uri: Uri) -> None:
    """Delete a file or a link."""
    with (where := Location(uri)).doing("delete") as system:
        if _has_children(where.require()):
            raise IsADirectoryError
        system.delete_file(where.path)


def delete_directory(uri: Uri) -> None:
    """Delete an empty directory."""
    with (where := Location(uri)).doing("delete the directory") as system:
        if names := children(uri):
            raise OSError(errno.ENOTEMPTY, f"it is not empty: it holds {names[0]!r}")
        system.delete_directory(where.path)


def delete_recursively(uri: Uri) -> None:
    """Delete all that can be deleted at and under a URI, following no link.

    The first failure is then raised, with `undeleted_files` and `undeleted_directories`.
    """
    failures: list[tuple[FileError, bool]] = []
    pending, directories = [Location(uri)], []
    while pending:
        where, is_file = pending.pop(), False
        try:
            is_file = not _has_children(stat(where.uri))
            if is_file:
                delete_file(where.uri)
            else:
                pending += [where / name for name in children(where.uri)]
                directories.append(where)
        except FileError as error:
            failures.append((error, is_file))
    for where in reversed(directories):
        try:
            # An implicit directory goes with its last file.
            with contextlib.suppress(MissingFileError):
                delete_directory(where.uri)
        except FileError as error:
            failures.append((error, False))
    if failures:
        first, files = failures[0][0], sum(is_file for _, is_file in failures)
        first.undeleted_files, first.undeleted_directories = files, len(failures) - files
        raise first


def _find(where: Location) -> FileStat | None:
    with where.doing("find"):
        return where.find()


def _has_children(found: FileStat) -> bool:
    return found.is_directory and not found.is_link


def _named(directory: Location, pattern: str) -> Iterable[str]:
    if not _WILDCARD.search(pattern):
        return [pattern] if _find(directory / pattern) else []
    try:
        return [name for name in children(directory.uri) if fnmatchcase(name, pattern)]
    except (MissingFileError, NotDirectoryError):
        return []
