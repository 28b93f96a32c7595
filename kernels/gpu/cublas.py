"""Matrix products on a card by cuBLAS, through CuPy. Without cuBLAS, the portable kernel runs."""

import functools
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import lanewise as lw
from lanewise.kernels.gpu.elementwise import plan_copy
from lanewise.kernels.gpu.geometry import View
from lanewise.kernels.gpu.matmul import MatMul, plan_matmul
from lanewise.kernels.gpu.matvec import is_matvec
from lanewise.kernels.gpu.plans import Plan, work_dtype
from lanewise.kernels.gpu.products import batch_axes, fold_batch, is_one_matrix
from lanewise.plugin_api import KernelConstruction, KernelContext
from lanewise.plugin_api.errors import FailedPreconditionError

# From cublas_api.h and library_types.h. CuPy does not name them all.
_AS_IT_IS, _TRANSPOSED = 0, 1
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION = 16
_COMPUTE_32F, _COMPUTE_64F = 68, 70
_DATA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
_MAX_INT = 2**31 - 1


class CublasMatMul(MatMul):
    def __init__(self, construction: KernelConstruction) -> None:
        super().__init__(construction)
        self._library = _library(construction.device.ordinal)

    def plan(self, out: View, *inputs: View) -> Plan:
        # Memory bounds a product with a vector, and a graph can replay our own launch.
        if self._library is None or is_matvec(fold_batch(out, *inputs)[0]):
            return plan_matmul(out, *inputs)
        return plan_gemm(self._library, out, *inputs)


class _Stream(NamedTuple):
    """A CUstream, in the protocol by which CuPy takes other libraries' streams."""

    pointer: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.pointer


class Library:
    """cuBLAS on one card. It has its own handle, so CuPy's settings, such as TF32, do not apply."""

    def __init__(self, ordinal: int) -> None:
        from cupy import cuda
        from cupy_backends.cuda.libs import cublas

        self._cuda, self._cublas, self._ordinal = cuda, cublas, ordinal
        self._handle = 0
        self._lock = threading.Lock()

    def gemm(self, stream: lw.Stream, *arguments: int) -> None:
        """Queue cublasGemmStridedBatchedEx."""
        cuda, cublas, queue = self._cuda, self._cublas, stream.handle
        pointer = queue.pointer
        assert pointer is not None
        try:
            # CuPy gives the handle its own current stream before every call.
            with (
                self._lock,
                cuda.Device(self._ordinal),
                cuda.Stream.from_external(_Stream(pointer)),
            ):
                if not self._handle:
                    self._handle = cublas.create()
                    cublas.setMathMode(self._handle, _NO_REDUCED_PRECISION)
                cublas.gemmStridedBatchedEx(self._handle, *arguments)
        except RuntimeError as error:
            # If the card is lost, or this is a forked child, this raises the error that says so.
            queue.is_idle()
            raise FailedPreconditionError(
                f"MatMul: cuBLAS failed on {stream.device} ({error}). If memory is short, call the "
                "device's release_cached_memory(); lw.get_op('MatMul')(a, b, _kernel='portable') "
                "does without cuBLAS"
            ) from None


@functools.cache
def _library(ordinal: int) -> Library | None:
    try:
        return Library(ordinal)
    except ImportError:
        return None


class _Matrices(NamedTuple):
    """An operand as cuBLAS sees it. Strides are in elements."""

    operation: int
    leading: int
    batch_stride: int


@dataclass(frozen=True, slots=True)
class _Gemm:
    """A plan. cuBLAS is column-major, so it is asked for the transpose: b.T @ a.T."""

    library: Library
    a: _Matrices
    b: _Matrices
    sizes: tuple[int, int, int, int]
    data_type: int
    compute_type: int
    scalars: Any
    """Keeps `one` and `zero` alive."""
    one: int
    zero: int

    def __call__(self, ctx: KernelContext, out: lw.Tensor, *operands: lw.Tensor) -> None:
        lw.apply(_GEMM, (out, *operands), {"plan": self, "stream": ctx.stream})

    def queue(self, stream: lw.Stream, out: lw.Tensor, *operands: lw.Tensor) -> None:
        a, b, kind = self.a, self.b, self.data_type
        batch, rows, columns, inner = self.sizes
        self.library.gemm(
            stream,
            *(b.operation, a.operation, columns, rows, inner, self.one),
            *(operands[1].address, kind, b.leading, b.batch_stride),
            *(operands[0].address, kind, a.leading, a.batch_stride),
            *(self.zero, out.address, kind, columns, rows * columns),
            *(batch, self.compute_type, _DEFAULT_ALGORITHM),
        )


def _queue(*tensors: lw.Tensor, plan: _Gemm, stream: lw.Stream) -> tuple[()]:
    plan.queue(stream, *tensors)
    return ()


# As an operation, the call shows whoever records launches that this product is more than those.
_GEMM = lw.Primitive("cuBLAS", _queue, is_stateful=True)


@dataclass(frozen=True, slots=True)
class _AfterCopy:
    """A plan that first replaces one operand with a contiguous copy."""

    position: int
    dense: View
    copy: Plan
    then: Plan

    def __call__(self, ctx: KernelContext, out: lw.Tensor, *operands: lw.Tensor) -> None:
        replaced = list(operands)
        replaced[self.position] = ctx.allocate_temp(self.dense.shape, self.dense.dtype)
        self.copy(ctx, replaced[self.position], operands[self.position])
        self.then(ctx, out, *replaced)


def plan_gemm(library: Library, out: View, *operands: View) -> Plan:
    """Plan `a @ b` into the contiguous `out`, copying an operand whose strides cuBLAS lacks."""
    folded = fold_batch(out, *operands)
    batch = batch_axes(folded[0])[0].size
    sizes = (batch, *folded[0].shape[-2:], operands[0].shape[-1])
    if not all(0 < size <= _MAX_INT for size in sizes):
        return plan_matmul(out, *operands)
    described = []
    for position, operand in enumerate(operands):
        matrices = _describe(folded[0], folded[1 + position])
        if matrices is None:
            source = operand.part(slice(-2, None)) if is_one_matrix(operand) else operand
            batch_shape = out.shape[:-2] if source is operand else ()
            dense = View.contiguous(out.dtype, batch_shape + operand.shape[-2:])
            others = (*operands[:position], dense, *operands[position + 1 :])
            then = plan_gemm(library, out, *others)
            return _AfterCopy(position, dense, plan_copy(dense, source), then)
        described.append(matrices)
    scalars = np.array([1, 0], work_dtype(out.dtype))
    return _Gemm(
        library,
        described[0],
        described[1],
        (sizes[0], sizes[1], sizes[2], sizes[3]),
        _DATA_TYPES[out.dtype.name],
        _COMPUTE_64F if scalars.real.itemsize == 8 else _COMPUTE_32F,
        scalars,
        scalars.ctypes.data,
        scalars.ctypes.data + scalars.itemsize,
    )


def _describe(out: View, view: View) -> _Matrices | None:
    batch, *more = batch_axes(out, view)
    itemsize = view.dtype.itemsize
    if more or batch.strides[1] < 0:
        return None
    for operation, slow, fast in ((_AS_IT_IS, -2, -1), (_TRANSPOSED, -1, -2)):
        length = view.shape[fast]
        leading = view.strides[slow] // itemsize if view.shape[slow] > 1 else length
        if (length == 1 or view.strides[fast] == itemsize) and length <= leading <= _MAX_INT:
            return _Matrices(operation, leading, batch.strides[1] // itemsize)
    return None
