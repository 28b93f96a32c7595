"""`lw.parallel_device`: the device as users hold it."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import lanewise as lw
from lanewise.devices.parallel import job, operations
from lanewise.devices.parallel.collectives import COMBINERS, ByCopies
from lanewise.devices.parallel.components import Components, Replicas
from lanewise.devices.parallel.nccl import ByNccl
from lanewise.plugin_api.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    OutOfRangeError,
)

_COLLECTIVES = {"copies": ByCopies, "nccl": ByNccl}


class ParallelDevice(lw.CustomDeviceHandle):
    """An op on its tensors runs on each of `devices`. `local_replicas` are this process's."""

    def __init__(self, name: str | None, devices: Sequence[lw.Device], collectives: str) -> None:
        self.devices = tuple(devices)
        self.size = len(devices)
        self.local_replicas = tuple(i for i, device in enumerate(devices) if not device.is_remote)
        local = [devices[replica] for replica in self.local_replicas]
        spans_ranks = len(local) < self.size
        self.collectives = _COLLECTIVES[collectives](local, spans_ranks)
        super().__init__(name or "PARALLEL", Replicas(local, spans_ranks), numbered=name is None)

    def pack(self, tensors: Sequence[Any]) -> lw.Tensor:
        """Return a tensor of copies of one array for each device, or for each local one."""
        values = list(tensors)
        if len(values) == self.size:
            values = [values[replica] for replica in self.local_replicas]
        if len(values) != len(self.local_replicas):
            raise InvalidArgumentError(f"{self} has {self.size} components; got {len(values)}")
        inputs = [x if isinstance(x, lw.Tensor) else lw.asarray(x, device="cpu") for x in values]
        if any(x.device is self for x in inputs):
            raise InvalidArgumentError(f"a tensor on {self} is packed already")
        Components(inputs)
        return lw.apply(operations.PACK, inputs, {"on": self})[0]

    def unpack(self, x: lw.Tensor) -> list[lw.Tensor]:
        """Return a copy of each component. One of another rank is only a handle."""
        if not isinstance(x, lw.Tensor) or x.device is not self:
            found = f"one on {x.device}" if isinstance(x, lw.Tensor) else type(x).__name__
            raise InvalidArgumentError(f"unpack takes a tensor on {self}; got {found}")
        local = iter(lw.apply(operations.UNPACK, (x,), {"on": self}))
        return [lw.empty_like(x, device=to) if to.is_remote else next(local) for to in self.devices]

    def scalars(self, values: Iterable[Any], dtype: Any = None) -> lw.Tensor:
        """Return a tensor of rank 0 that has another number on each device."""
        numbers = lw.asarray(list(values), dtype=dtype, device="cpu")
        if numbers.shape != (self.size,):
            raise InvalidArgumentError(
                f"{self} needs {self.size} numbers; got shape {numbers.shape}"
            )
        return self.pack(lw.unstack(numbers))

    def replica_ids(self, dtype: Any = np.int64) -> lw.Tensor:
        """Return a tensor of rank 0 that has each device's place in `devices`."""
        return self.scalars(range(self.size), dtype)

    def shard(self, x: Any, axis: int = 0) -> lw.Tensor:
        """Cut an array into equal parts along an axis, and pack them."""
        x = x if isinstance(x, lw.Tensor) else lw.asarray(x, device="cpu")
        whole, rows = lw.moveaxis(x, axis, 0), self._share(x, axis)
        parts = [whole[replica * rows : (replica + 1) * rows] for replica in self.local_replicas]
        return self.pack([lw.moveaxis(part, 0, axis) for part in parts])

    def all_reduce(self, x: lw.Tensor, reduction: str = "sum") -> lw.Tensor:
        """Give every device the components' "sum", "mean", "prod", "max" or "min"."""
        x = self._reducible(x, reduction)
        op = (
            operations.ALL_REDUCE
            if reduction in ("sum", "mean")
            else operations.ALL_REDUCE_NONLINEAR
        )
        return lw.apply(op, (x,), {"on": self, "reduction": reduction})[0]

    def reduce_scatter(self, x: lw.Tensor, reduction: str = "sum", axis: int = 0) -> lw.Tensor:
        """As `all_reduce`, but each device gets only its part along an axis."""
        x = self._reducible(x, reduction)
        self._share(x, axis)
        op = (
            operations.REDUCE_SCATTER
            if reduction in ("sum", "mean")
            else operations.REDUCE_SCATTER_NONLINEAR
        )
        (result,) = lw.apply(op, (lw.moveaxis(x, axis, 0),), {"on": self, "reduction": reduction})
        return lw.moveaxis(result, 0, axis)

    def all_gather(self, x: lw.Tensor, axis: int = 0) -> lw.Tensor:
        """Give every device all the components, joined along an axis. Scalars become a vector."""
        x = self._here(x)
        x = lw.moveaxis(x if x.ndim else x[None], axis, 0)
        return lw.moveaxis(lw.apply(operations.ALL_GATHER, (x,), {"on": self})[0], 0, axis)

    def broadcast(self, x: lw.Tensor, root: int = 0) -> lw.Tensor:
        """Give every device the component of the replica `root`."""
        if not 0 <= operator.index(root) < self.size:
            raise OutOfRangeError(f"{self} has replicas 0 to {self.size - 1}; got root {root}")
        return lw.apply(operations.BROADCAST, (self._here(x),), {"on": self, "root": int(root)})[0]

    def close(self) -> None:
        collectives = vars(self).pop("collectives", None)
        super().close()
        if collectives is not None:
            collectives.close()

    def _here(self, x: lw.Tensor) -> lw.Tensor:
        if not isinstance(x, lw.Tensor):
            raise ArgumentTypeError(f"a collective takes a tensor; got {type(x).__name__}")
        return x.to(self)

    def _reducible(self, x: lw.Tensor, reduction: str) -> lw.Tensor:
        x = self._here(x)
        if reduction not in COMBINERS:
            raise InvalidArgumentError(
                f"a reduction is one of {', '.join(COMBINERS)}; got {reduction!r}"
            )
        refused = {"mean": "biu", "max": "c", "min": "c"}.get(reduction, "b")
        if x.dtype.kind in refused:
            raise ArgumentTypeError(f"there is no {reduction} of {x.dtype}; convert with astype")
        return x

    def _share(self, x: lw.Tensor, axis: int) -> int:
        length = lw.moveaxis(x, axis, 0).shape[0]
        if length % self.size:
            raise InvalidArgumentError(
                f"axis {axis} of shape {x.shape} does not divide among {self.size} devices"
            )
        return length // self.size


def parallel_device(
    devices: Iterable[lw.Device | str],
    *,
    name: str | None = None,
    across_ranks: bool = True,
    collectives: str = "copies",
) -> ParallelDevice:
    """Return a device that runs each op on all of `devices`, which may repeat or be parallel.

    Under `mpiexec`, the names stand for those devices on every rank, unless they give tasks or
    `across_ranks` is off. `collectives` may be "nccl", for several cards in one process.
    """
    if isinstance(devices, str | lw.Device) or not (listed := list(map(lw.device, devices))):
        raise InvalidArgumentError(f"a parallel device needs a list of devices; got {devices!r}")
    if collectives not in _COLLECTIVES:
        raise InvalidArgumentError(f"collectives is 'copies' or 'nccl'; got {collectives!r}")
    if any(x.is_remote for x in listed) or (across_ranks and lw.rank_count() > 1):
        listed = _on_every_rank(listed)
    return ParallelDevice(name, listed, collectives)


def _on_every_rank(devices: list[lw.Device]) -> list[lw.Device]:
    if not any(device.is_remote for device in devices):
        if any(isinstance(device, ParallelDevice) for device in devices):
            raise InvalidArgumentError(
                "nested parallel devices stay in one process: pass across_ranks=False"
            )
        names = [device.name.rpartition("/")[2] for device in devices]
        tasks = [f"/job:worker/replica:0/task:{task}" for task in range(lw.rank_count())]
        devices = [lw.device(f"{task}/{name}") for task in tasks for name in names]
    owners = [getattr(device, "task", lw.rank()) for device in devices]
    each = len(devices) // lw.rank_count()
    with job.joined().agreeing(f"parallel_device of {len(devices)} devices"):
        pass
    if owners != [task for task in range(lw.rank_count()) for _ in range(each)]:
        raise InvalidArgumentError(
            f"a parallel device across {lw.rank_count()} ranks needs equally many devices of each, "
            f"in order; got devices of tasks {owners}"
        )
    return devices
