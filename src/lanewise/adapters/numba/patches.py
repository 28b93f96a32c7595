"""Everything that is replaced in numba-cuda. Importing this imports numba."""

import functools

from numba.cuda import dispatcher
from numba.cuda.core import config
from numba.cuda.cudadrv import devicearray, nvrtc, nvvm
from numba.cuda.cudadrv import driver as numba_driver
from numba.cuda.memory_management import nrt

from lanewise.adapters.versions import require_tested_version
from lanewise.plugin_api.errors import FailedPreconditionError


@functools.cache
def install() -> None:
    """Put the simulator where numba-cuda expects NVIDIA's driver."""
    require_tested_version("numba-cuda")
    if config.ENABLE_CUDASIM:
        raise FailedPreconditionError(
            "NUMBA_ENABLE_CUDASIM is set, so numba would interpret the kernels and lanewise would "
            "check nothing; unset it"
        )
    if numba_driver.driver.pid is not None:
        raise FailedPreconditionError(
            "numba has already started the card's driver; call lanewise.numba_compat.enable() first"
        )
    _replace_the_driver()
    _replace_the_linker()
    _cache_compiles()
    _check_indices()
    _watch_downloads()


def _replace_the_driver() -> None:
    from lanewise.adapters.numba import kernels, views
    from lanewise.adapters.numba.driver import Bindings, keeping_the_owner

    numba_driver.binding = Bindings()
    numba_driver.ExperimentalDevice = views.CoreDevice
    numba_driver.ExperimentalStream = views.CoreStream
    numba_driver.load_module_image = kernels.load_module_image
    manager = numba_driver.HostOnlyCUDAMemoryManager
    manager.mempin = keeping_the_owner(manager.mempin)
    devicearray.StridedMemoryView = views.View
    devicearray.Buffer = views.Buffer
    for module in (dispatcher, nrt):
        module.launch, module.LaunchConfig = kernels.launch, kernels.launch_config
    # The stand-ins have the interface of cuda.core 1.0, whichever is installed.
    numba_driver.CUDA_CORE_GT_0_6 = True
    for module in (numba_driver, dispatcher, nrt):
        module.CUDA_CORE_GE_1_0 = True
    if not config.DISABLE_CUDA:
        numba_driver.driver.is_initialized = False
        numba_driver.driver.initialization_error = None


def _replace_the_linker() -> None:
    from numba.cuda import codegen

    from lanewise.adapters.numba import compiling, linking, names
    from lanewise.kernels.compile.numba import adapters

    adapters.repair_for_good()
    numba_driver._Linker = nrt._Linker = linking.Linker
    nvrtc.Program = compiling.Program
    dispatcher.compile_cuda = compiling.with_lines(dispatcher.compile_cuda)
    owner = dispatcher.CUDADispatcher
    owner.add_overload = names.recording_names(owner.add_overload)
    owner = codegen.CUDACodeLibrary
    owner._link_all = linking.skipping_idle_lto(owner._link_all)
    owner = codegen.JITCUDACodegen
    owner.magic_tuple = compiling.apart_from_a_cards(owner.magic_tuple)


def _cache_compiles() -> None:
    from numba.cuda.core.bytecode import FunctionIdentity

    from lanewise.adapters.numba import caching

    numbered = caching.numbering_by_name(FunctionIdentity.from_function)
    FunctionIdentity.from_function = staticmethod(numbered)
    nvvm.compile_ir = caching.through_the_cache(nvvm.compile_ir)
    nvvm.CompilationUnit.compile = caching.noting_warnings(nvvm.CompilationUnit.compile)


def _watch_downloads() -> None:
    from lanewise.adapters.downloads import unwatched, watching

    base, array = devicearray.DeviceNDArrayBase, devicearray.DeviceNDArray
    base.copy_to_host = watching(base.copy_to_host)
    array._do_getitem = watching(array._do_getitem)
    # For a broadcast array this downloads an element, only to look at its type.
    devicearray.array_core = unwatched(devicearray.array_core)


def _check_indices() -> None:
    from numba.cuda.codegen import CUDACodeLibrary

    from lanewise.adapters.numba import indices
    from lanewise.kernels.compile.numba.tracing import recording_replacements

    for replacement in recording_replacements():
        setattr(*replacement)
    CUDACodeLibrary.get_cufunc = indices.offering_the_checked_build(CUDACodeLibrary.get_cufunc)
    CUDACodeLibrary.get_llvm_str = indices.hiding_the_checks(CUDACodeLibrary.get_llvm_str)
    devicearray.DeviceNDArray.__iter__ = indices.items_of
    devicearray.DeviceNDArray.__reversed__ = indices.reversed_items_of
