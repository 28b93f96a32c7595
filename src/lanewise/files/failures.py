"""Restating a file system's exceptions as lanewise's, with the action and the file's name."""

import contextlib
import errno
from collections.abc import Iterator

from lanewise.plugin_api import errors

_BY_CLASS: dict[type[OSError], tuple[type[errors.FileError], str]] = {
    FileNotFoundError: (errors.MissingFileError, "no such file or directory"),
    FileExistsError: (errors.PathExistsError, "it exists already"),
    IsADirectoryError: (errors.IsDirectoryError, "it is a directory"),
    NotADirectoryError: (errors.NotDirectoryError, "not a directory"),
    PermissionError: (errors.PermissionDeniedError, "permission denied"),
}
_BY_NUMBER: dict[int | None, type[errors.FileError]] = {
    errno.ENOTEMPTY: errors.DirectoryNotEmptyError,
    errno.ENOSPC: errors.NoSpaceError,
    errno.EDQUOT: errors.NoSpaceError,
    errno.EFBIG: errors.NoSpaceError,
    errno.ESTALE: errors.FileChangedError,
}


@contextlib.contextmanager
def restated(action: str, what: object) -> Iterator[None]:
    """Raise "cannot {action} {what}: cause" for an `OSError` or a missing member."""
    try:
        yield
    except errors.Error:
        raise
    except NotImplementedError as error:
        cause = str(error) or "its file system does not support that"
        raise errors.UnimplementedError(f"cannot {action} {what}: {cause}") from error
    except OSError as error:
        kind, cause = next(
            (found for builtin, found in _BY_CLASS.items() if isinstance(error, builtin)),
            (_BY_NUMBER.get(error.errno, errors.FileError), str(error) or repr(error)),
        )
        failure = kind(f"cannot {action} {what}: {error.strerror or cause}")
        failure.errno = error.errno
        raise failure from error
