"""A file that had to be fetched whole."""

from lanewise.plugin_api import RandomAccessFile


class WholeFile(RandomAccessFile):
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self.size = len(data)

    def read_into(self, offset: int, target: memoryview) -> int:
        return put(self._data[offset : offset + len(target)], target)


def put(data: bytes | memoryview, target: memoryview) -> int:
    """Copy a reply to the start of the range that it answers, and return its size."""
    if len(data) > len(target):
        raise OSError(f"{len(data)} bytes came in reply to a request for {len(target)}")
    target[: len(data)] = data
    return len(data)
