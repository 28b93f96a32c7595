"""DLPack capsules, for any device and dtype.

NumPy makes and consumes them, so their deleters are native code that is safe at any moment. It
knows only the CPU and its own dtypes, so those two fields are rewritten around it. An array that
stands for device memory is never read.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lanewise.plugin_api.dtypes import DType, as_dtype
from lanewise.plugin_api.errors import ExchangeError

# From dlpack.h.
CPU, CUDA, CUDA_HOST, EXTENSION, CUDA_MANAGED = 1, 2, 3, 12, 13
VERSION = (1, 0)
_UNSIGNED, _BFLOAT = 1, 4
_READ_ONLY, _COPIED = 1, 2
_VERSIONED = b"dltensor_versioned"

_BFLOAT16 = as_dtype("bfloat16")


class _Tensor(ctypes.Structure):
    """The fields that a DLTensor starts with."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self._owner = owner


class _Producer:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def array_at(
    address: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...], owner: object
) -> NDArray[Any]:
    """Return a writable array over memory that `owner` keeps alive."""
    if 0 in shape:
        return np.empty(shape, dtype)
    facts = {"shape": shape, "strides": strides, "typestr": f"|V{dtype.itemsize}", "version": 3}
    return np.asarray(_Memory({**facts, "data": (address, False)}, owner)).view(dtype)


def make_capsule(
    array: NDArray[Any], device: tuple[int, int], max_version: Any, is_copy: bool
) -> Any:
    """Return the capsule of an array, as if it were on `device`."""
    is_bfloat16 = array.dtype == _BFLOAT16
    capsule = (array.view(np.uint16) if is_bfloat16 else array).__dlpack__(max_version=max_version)
    tensor, header = _open(capsule)
    tensor.device_type, tensor.device_id = device
    if is_bfloat16:
        tensor.code = _BFLOAT
    if header and is_copy:
        header.flags |= _COPIED
    return capsule


def consume_capsule(capsule: Any) -> tuple[NDArray[Any], bool]:
    """Return an array that owns the capsule's memory, and whether that may be written."""
    tensor, header = _open(capsule)
    fields = tensor.device_type, tensor.code
    is_bfloat16 = (tensor.code, tensor.bits) == (_BFLOAT, 16)
    tensor.device_type, tensor.code = CPU, _UNSIGNED if is_bfloat16 else tensor.code
    try:
        owner = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(f"no tensor can hold this array: {error}") from None
    finally:
        tensor.device_type, tensor.code = fields
    dtype = _BFLOAT16 if is_bfloat16 else as_dtype(owner.dtype)
    array = array_at(owner.ctypes.data, dtype, owner.shape, owner.strides, owner)
    return array, not (header and header.flags & _READ_ONLY)


def _open(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), None
    if name != _VERSIONED:
        raise ExchangeError(f"the capsule {name!r} is not an unused one of DLPack")
    header = _Versioned.from_address(_pointer_of(capsule, name))
    if header.version[0] != VERSION[0]:
        raise ExchangeError(f"DLPack {header.version[0]} is not known; version 1 was asked for")
    return header.tensor, header
