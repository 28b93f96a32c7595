"""NumPy's .npy: one array, after a header that NumPy parses."""

import io
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

import numpy as np
from numpy.lib import format as numpy_format

from lanewise.checkpoints.stored import (
    Fill,
    Malformed,
    Outgoing,
    Stored,
    filling_from,
    require_possible,
)
from lanewise.files import Reader
from lanewise.plugin_api import dtypes
from lanewise.plugin_api.errors import ArgumentTypeError

MAGIC = numpy_format.MAGIC_PREFIX

HEADER_ROOM = 10_240
"""NumPy refuses a header of more than 10,000 bytes."""


class Npy:
    """See `Contents`. The one array has the empty name."""

    format = "npy"
    names: Sequence[str] = ("",)
    metadata: Mapping[str, str] = MappingProxyType({})

    def __init__(self, file: Reader, start: bytes) -> None:
        self._file = file
        self._stored = parse_header("", start, file.size)

    def describe(self, name: str) -> Stored:
        return self._stored

    def stream(self, arrays: Sequence[Stored]) -> Iterator[tuple[Stored, Fill]]:
        for stored in arrays:
            yield stored, filling_from(self._file, stored.offset)


def parse_header(name: str, start: bytes, size: int) -> Stored:
    """Describe the array of an .npy of `size` bytes, from its first `HEADER_ROOM`."""
    what, stream = repr(name) if name else "the array", io.BytesIO(start)
    try:
        major, _ = numpy_format.read_magic(stream)
        # Version 3 differs from 2 only in the names of a record's fields.
        read = (
            numpy_format.read_array_header_1_0 if major == 1 else numpy_format.read_array_header_2_0
        )
        shape, is_fortran, dtype = read(stream)
    except (
        ValueError,
        TypeError,
        LookupError,
        SyntaxError,
        RecursionError,
        tokenize.TokenError,
    ) as error:
        raise Malformed(f"the header of {what} is cut off or damaged: {error}") from None
    if dtype.newbyteorder("=") not in dtypes.ALL:
        return Stored(name, _foreign_name(dtype), shape, stream.tell())
    stored = require_possible(Stored(name, dtype, shape, stream.tell(), is_fortran), what)
    if stored.nbytes > size - stored.offset:
        raise Malformed(
            f"it is cut off: {what} claims shape {shape} of {dtype.name}, {stored.nbytes} bytes, "
            f"and has {size - stored.offset}"
        )
    return stored


def _foreign_name(dtype: np.dtype[np.generic]) -> str:
    if dtype.hasobject:
        return "Python objects, which are never unpickled"
    return (
        "untyped pairs of bytes (only safetensors keeps bfloat16)" if dtype == "V2" else str(dtype)
    )


def header_of(name: str, array: Outgoing) -> bytes:
    """Return what comes before an array's bytes."""
    if array.dtype.name == "bfloat16":
        raise ArgumentTypeError(
            f"{repr(name) if name else 'the array'} is bfloat16, which NumPy's formats lack; "
            "use .safetensors, or convert it to float32"
        )
    stream = io.BytesIO()
    fields = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    numpy_format.write_array_header_1_0(stream, fields)
    return stream.getvalue()
