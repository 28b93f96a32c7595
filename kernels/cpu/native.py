"""Turns the numba loops of `loops` into machine code that is kept on disk.

numba's own cache goes by one file's time stamp, and loads only after numba has been imported, which
takes a second. This one is keyed on all the sources and the CPU, and a hit needs only llvmlite.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lanewise.kernels.compile.cache import source_digest
from lanewise.kernels.compile.toolchain import cached

CAN_COMPILE = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")

_library_numbers = itertools.count()


@functools.cache
def compiled_loop(factory: str, *parameters: object) -> Callable[..., None]:
    """Return the loop that `loops.<factory>` makes of the parameters, which it gets as text.

    It takes addresses and integers, and releases the GIL.
    """
    import llvmlite.binding as llvm

    arguments = tuple(map(str, parameters))

    def key() -> list[str]:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        return [source_digest(Path(__file__).parent), *_host(), repr(settings), factory, *arguments]

    symbol, arity, code = cached("cpu", key, lambda: _compile(factory, arguments))
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(symbol).link(_linker(), f"loop.{next(_library_numbers)}")
    # numba's functions first take the places of a result and of an exception. Ours have neither.
    types = [ctypes.c_void_p] * 2 + [ctypes.c_ssize_t] * arity
    loop: Any = ctypes.CFUNCTYPE(None, *types)(library[symbol])
    loop.library = library  # The code lives as long as this does.
    unused = ctypes.pointer(ctypes.c_void_p())
    return functools.partial(loop, unused, unused)


def _compile(factory: str, arguments: tuple[str, ...]) -> tuple[str, int, bytes]:
    import llvmlite.binding as llvm

    from lanewise.kernels.cpu import loops

    function = getattr(loops, factory)(*arguments)
    ((signature, compiled),) = function.overloads.items()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(*_host(), opt=3, reloc="pic", codemodel="small")
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(function.inspect_llvm(signature), context) as module,
    ):
        code = bytes(machine.emit_object(module))
    return compiled.fndesc.mangled_name, len(signature), code


@functools.cache
def _host() -> tuple[str, str]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@functools.cache
def _linker() -> Any:
    import llvmlite.binding as llvm

    return llvm.create_lljit_compiler(use_jit_link=True)
