"""Collectives among one process's cards by NCCL, through CuPy. It has not yet run on any."""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import lanewise as lw
from lanewise.devices.parallel.collectives import ByCopies, Tensors
from lanewise.plugin_api.errors import InvalidArgumentError, UnavailableError

_DTYPES = {"int8", "uint8", "int32", "uint32", "int64", "uint64"}
_DTYPES |= {"float16", "bfloat16", "float32", "float64"}
# NCCL does not say what its min and max make of a NaN, so those go by copies.
_REDUCTIONS = {"sum": "NCCL_SUM", "mean": "NCCL_AVG", "prod": "NCCL_PROD"}


class ByNccl(ByCopies):
    def __init__(self, devices: Sequence[lw.Device], spans_ranks: bool) -> None:
        super().__init__(devices, spans_ranks)
        are_cards = all(device.platform == "cuda" for device in devices)
        if spans_ranks or not are_cards or len(set(devices)) < len(devices):
            raise InvalidArgumentError(
                f"NCCL needs distinct cards of one process; got {', '.join(map(str, devices))}"
            )
        from cupy.cuda import nccl

        if not nccl.available:
            raise UnavailableError("NCCL is missing; install lanewise with the extra `nccl`")
        warnings.warn("collectives by NCCL are untested on real cards", stacklevel=4)
        self._nccl = nccl
        self._communicators = nccl.NcclCommunicator.initAll([x.ordinal for x in devices])
        self._lock = threading.Lock()

    def all_reduce(self, tensors: Tensors, reduction: str) -> Tensors:
        if (codes := self._codes(tensors[0], reduction)) is None:
            return super().all_reduce(tensors, reduction)
        return self._group("allReduce", tensors, tensors[0].shape, lambda x, y: (x.size, *codes))

    def reduce_scatter(self, tensors: Tensors, reduction: str) -> Tensors:
        if (codes := self._codes(tensors[0], reduction)) is None:
            return super().reduce_scatter(tensors, reduction)
        shape = (len(tensors[0]) // len(tensors), *tensors[0].shape[1:])
        return self._group("reduceScatter", tensors, shape, lambda x, y: (y.size, *codes))

    def all_gather(self, tensors: Tensors) -> Tensors:
        shape, byte = (len(tensors[0]) * len(tensors), *tensors[0].shape[1:]), self._nccl.NCCL_UINT8
        return self._group("allGather", tensors, shape, lambda x, y: (x.nbytes, byte))

    def broadcast(self, tensors: Tensors, root: int) -> Tensors:
        byte = self._nccl.NCCL_UINT8
        return self._group(
            "broadcast", tensors, tensors[0].shape, lambda x, y: (x.nbytes, byte, root)
        )

    def close(self) -> None:
        for communicator in self._communicators:
            communicator.destroy()

    def _codes(self, x: lw.Tensor, reduction: str) -> tuple[int, int] | None:
        if x.dtype.name not in _DTYPES or reduction not in _REDUCTIONS:
            return None
        names = (f"NCCL_{x.dtype.name.upper()}", _REDUCTIONS[reduction])
        return getattr(self._nccl, names[0]), getattr(self._nccl, names[1])

    def _group(
        self, method: str, tensors: Tensors, shape: Any, middle: Callable[..., Sequence[int]]
    ) -> Tensors:
        inputs = [x.contiguous() for x in tensors]
        outputs = [lw.empty(shape, dtype=x.dtype, device=x.device) for x in inputs]
        calls = []
        for x, y in zip(inputs, outputs, strict=True):
            x.storage.use(stream := x.device.current_stream, writes=False)
            y.storage.use(stream, writes=True)
            calls.append((x.address, y.address, *middle(x, y), stream.handle.pointer))
        # One thread that drives several cards must issue their calls as a group.
        with self._lock:
            self._nccl.groupStart()
            try:
                for communicator, arguments in zip(self._communicators, calls, strict=True):
                    getattr(communicator, method)(*arguments)
            finally:
                self._nccl.groupEnd()
        return outputs
