"""The disk cache of compiled code. Entries are disposable: a damaged one is a miss."""

import contextlib
import hashlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """Return LANEWISE_CACHE_DIR, or else `lanewise` in the user's cache folder."""
    if chosen := os.environ.get("LANEWISE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lanewise"


def digest(parts: Iterable[str | bytes]) -> str:
    """Hash `parts` so that no other sequence of parts gives the same key."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()


def source_digest(folder: Path) -> str:
    """Hash the code under `folder`, so that editing a compiler retires what it made."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".ll", ".cuh"))
    return digest(path.read_bytes() for path in files)


def code_digest(function: Any) -> str:
    """Hash a Python function's own instructions and constants, wherever in its file it stands."""

    def parts(code: CodeType) -> Iterator[str | bytes]:
        yield code.co_code
        yield from code.co_names + code.co_varnames
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from parts(constant)
            else:
                yield repr(sorted(map(repr, constant)) if type(constant) is frozenset else constant)

    code = getattr(inspect.unwrap(function), "__code__", None)
    return digest(parts(code) if code else ())


class DiskCache:
    """Bytes by key, in one folder that any number of processes may share."""

    def __init__(self, section: str) -> None:
        self._section = section

    def get(self, key: str) -> bytes | None:
        """Return the entry for a key from `digest`, or None if it is absent or damaged."""
        try:
            stored = (cache_directory() / self._section / key).read_bytes()
        except OSError:
            return None
        value = stored[_DIGEST_BYTES:]
        return value if stored[:_DIGEST_BYTES] == _checksum(key, value) else None

    def put(self, key: str, value: bytes) -> None:
        """Store an entry atomically. A full or read-only disk costs only the next compile."""
        folder = cache_directory() / self._section
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                draft = Path(scratch) / key
                draft.write_bytes(_checksum(key, value) + value)
                draft.replace(folder / key)

    def get_or_create(self, key: str, create: Callable[[], bytes]) -> bytes:
        """Return the entry, making and storing it on a miss."""
        value = self.get(key)
        if value is None:
            value = create()
            self.put(key, value)
        return value


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(key.encode() + value).digest()
