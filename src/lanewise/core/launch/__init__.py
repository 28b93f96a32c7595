"""Users' kernels: checking a launch, packing its arguments, and handing it to a device."""

from lanewise.core.launch.python import Kernel, kernel
from lanewise.core.launch.raw import RawKernel, RawModule
from lanewise.core.launch.templates import RawTemplate

__all__ = ["Kernel", "RawKernel", "RawModule", "RawTemplate", "kernel"]
