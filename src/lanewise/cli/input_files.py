"""The arrays that a command's `file` and `file:key` arguments mean."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from lanewise.files.locations import Location

# A URL's query may come between the suffix and the key.
_WITH_KEY = re.compile(
    r"(.*?\.(?:npy|npz|safetensors)(?:\?[^:]*)?):(?!:)(.*)", re.IGNORECASE | re.DOTALL
)


class StoredArray(NamedTuple):
    """One array of a file, not yet read."""

    uri: str
    key: str | None

    def __str__(self) -> str:
        return f"{Location(self.uri)}" + ("" if self.key is None else f":{self.key}")

    def read(self) -> NDArray[Any]:
        """Return the array, contiguous and in this machine's byte order."""
        loaded = lw.load(self.uri, "cpu", names=self.key)
        tensor: lw.Tensor = loaded if self.key is None else loaded[self.key]
        return np.asarray(tensor.host_view(), order="C")


def find_arrays(argument: str, parameters: Sequence[str]) -> list[StoredArray]:
    """Return the arrays that `file` or `file:key` means; keys that are parameters go in order."""
    match = _WITH_KEY.fullmatch(argument)
    if match and ("://" in argument or not lw.files.exists(argument)):
        return [StoredArray(match[1], match[2])]
    contents = lw.inspect_file(argument)
    if contents.format == "npy":
        return [StoredArray(argument, None)]
    keys = sorted(contents.tensors) if contents.format == "safetensors" else list(contents.tensors)
    if set(keys) <= set(parameters):
        keys.sort(key=parameters.index)
    return [StoredArray(argument, key) for key in keys]
