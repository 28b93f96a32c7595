"""For `mpiexec`: prints the seconds of our all_reduce, and of mpi4py's into a reused array."""

import numpy as np
from mpi4py import MPI

import lanewise as lw
from bench.test_graphs import in_turns

SIZE = 2**24

device = lw.parallel_device(["cpu"])
source, target = np.full(SIZE, lw.rank() + 1, np.float32), np.empty(SIZE, np.float32)
x = device.pack([source])
MPI.COMM_WORLD.Allreduce(source, target)
lw.testing.assert_close(device.unpack(device.all_reduce(x))[lw.rank()], target)
seconds = list(
    in_turns(lambda: device.all_reduce(x), lambda: MPI.COMM_WORLD.Allreduce(source, target))
)
if lw.rank() == 0:
    print(*seconds)
