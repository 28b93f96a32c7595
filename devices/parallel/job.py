"""This process's part in an MPI job: collectives that every rank has first agreed on."""

import functools
import hashlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from lanewise.plugin_api.errors import FailedPreconditionError, RankError, UnavailableError

_EXITING = "has ended"
_TEXT_BYTES = 224
_DIGEST_BYTES = 32
_NAP_SECONDS = 0.002
_REDUCTIONS = {"sum": "SUM", "mean": "SUM", "prod": "PROD", "max": "MAX", "min": "MIN"}

_starting = threading.Lock()


class Job:
    """Tensors may be on any device, and results are on `cpu`."""

    def __init__(self) -> None:
        try:
            from mpi4py import MPI
        except ImportError:
            raise UnavailableError(
                "a device that spans ranks needs mpi4py; install lanewise with the extra `mpi`"
            ) from None
        self._mpi: Any = MPI
        if MPI.COMM_WORLD.size != lw.rank_count():
            raise UnavailableError(
                f"mpiexec started {lw.rank_count()} ranks, but mpi4py sees {MPI.COMM_WORLD.size}; "
                "use the mpiexec of the MPI library that mpi4py loads"
            )
        # Our own, so that the program's messages never meet ours.
        self._world = MPI.COMM_WORLD.Dup()
        self._process = os.getpid()
        self._lock = threading.Lock()

    def all_reduce(self, x: lw.Tensor, reduction: str) -> lw.Tensor:
        source, result = _on_host(x), lw.empty_like(x, device="cpu")
        with self.agreeing(f"all_reduce ({reduction}) of {_outline(x)}"):
            self._world.Allreduce(source, result.host_view(), self._operator(reduction, x.dtype))
        return result

    def reduce_scatter(self, x: lw.Tensor, reduction: str) -> lw.Tensor:
        shape = (len(x) // lw.rank_count(), *x.shape[1:])
        source, result = _on_host(x), lw.empty(shape, dtype=x.dtype, device="cpu")
        with self.agreeing(f"reduce_scatter ({reduction}) of {_outline(x)}"):
            operator = self._operator(reduction, x.dtype)
            self._world.Reduce_scatter_block(source, result.host_view(), operator)
        return result

    def all_gather(self, x: lw.Tensor) -> lw.Tensor:
        shape = (len(x) * lw.rank_count(), *x.shape[1:])
        source, result = _on_host(x), lw.empty(shape, dtype=x.dtype, device="cpu")
        with self.agreeing(f"all_gather of {_outline(x)}"):
            self._world.Allgather(_bytes(source), _bytes(result.host_view()))
        return result

    def broadcast(self, x: lw.Tensor, rank: int, root: int) -> lw.Tensor:
        is_source = rank == lw.rank()
        result = (
            lw.asarray(x, device="cpu", copy=True) if is_source else lw.empty_like(x, device="cpu")
        )
        with self.agreeing(f"broadcast from replica {root} of {_outline(x)}"):
            self._world.Bcast(_bytes(result.host_view()), rank)
        return result

    @contextmanager
    def agreeing(self, what: str) -> Iterator[None]:
        """Raise `RankError` on every rank unless all are here for `what`.

        Whatever can fail on one rank alone belongs before this.
        """
        if os.getpid() != self._process:
            raise FailedPreconditionError("a forked child is no rank, so it can join no collective")
        with self._lock:
            headings = self._exchange(f"is in {what}", patient=False)
            if len(set(headings)) > 1:
                raise RankError(f"the ranks disagree: {_by_rank(headings)}")
            yield

    def leave(self) -> None:
        """Wait until every rank is ending. One that starts a collective meanwhile gets an error."""
        with self._lock:
            while len(set(self._exchange(_EXITING, patient=True))) > 1:
                pass

    def _exchange(self, text: str, patient: bool) -> list[bytes]:
        data = text.encode()
        own = hashlib.sha256(data).digest() + data[:_TEXT_BYTES].ljust(_TEXT_BYTES)
        every = bytearray(len(own) * lw.rank_count())
        request = self._world.Iallgather(own, every)
        # MPI waits by spinning, which a rank with nothing left to do should not.
        while patient and not request.Test():
            time.sleep(_NAP_SECONDS)
        request.Wait()
        return [bytes(every[start : start + len(own)]) for start in range(0, len(every), len(own))]

    def _operator(self, reduction: str, dtype: np.dtype[Any]) -> Any:
        if reduction in ("max", "min") and dtype.kind in "fb":
            return self._numpy_operator(np.maximum if reduction == "max" else np.minimum, dtype)
        return getattr(self._mpi, _REDUCTIONS[reduction])

    @functools.cache  # noqa: B019
    def _numpy_operator(self, ufunc: np.ufunc, dtype: np.dtype[Any]) -> Any:
        """MPI's own take no bools, and keep or drop a NaN by its place."""

        def combine(source: Any, target: Any, _: Any) -> None:
            ufunc(np.frombuffer(source, dtype), into := np.frombuffer(target, dtype), out=into)

        return self._mpi.Op.Create(combine, commute=True)


_job = functools.cache(Job)


def joined() -> Job:
    """Start MPI, once. Every rank must come here."""
    with _starting:
        return _job()


def has_joined() -> bool:
    """Say whether `joined` has succeeded."""
    return bool(_job.cache_info().currsize)


def _on_host(x: lw.Tensor) -> NDArray[Any]:
    return x.to("cpu").contiguous().host_view()


def _bytes(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(-1).view(np.uint8)


def _outline(x: lw.Tensor) -> str:
    return f"{x.dtype}{list(x.shape)}"


def _by_rank(headings: list[bytes]) -> str:
    groups = defaultdict(list)
    for rank, heading in enumerate(headings):
        groups[heading].append(str(rank))
    return "; ".join(
        f"rank {', '.join(ranks)} {heading[_DIGEST_BYTES:].decode(errors='replace').strip()}"
        for heading, ranks in groups.items()
    )
