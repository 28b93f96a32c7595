"""Turns the numba loops of `loops`, and generated LLVM IR, into machine code that is kept on disk.

numba's own cache goes by one file's time stamp, and loads only after numba has been imported, which
takes a second. This one is keyed on all the sources and the CPU, and a hit needs only llvmlite.
"""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Sequence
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
    arguments = tuple(map(str, parameters))

    def key() -> list[str]:
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        return [source_digest(Path(__file__).parent), *_host(), repr(settings), factory, *arguments]

    symbol, arity, code = cached("cpu", key, lambda: _compile(factory, arguments))
    # numba's functions first take the places of a result and of an exception. Ours have neither.
    loop = _linked(code, symbol, [ctypes.c_void_p] * 2 + [ctypes.c_ssize_t] * arity)
    unused = ctypes.pointer(ctypes.c_void_p())
    return functools.partial(loop, unused, unused)


def compiled_module(text: str, symbol: str, parameters: Sequence[Any]) -> Callable[..., None]:
    """Return a function of LLVM IR, which takes these ctypes and releases the GIL."""
    code = cached("cpu", lambda: [*_host(), text], lambda: _object_file(text, optimizes=True))
    return _linked(code, symbol, parameters)


def host_has(feature: str) -> bool:
    """Say whether this CPU has a feature, by LLVM's name for it."""
    return f"+{feature}" in _host()[1].split(",")


def _linked(code: bytes, symbol: str, parameters: Sequence[Any]) -> Callable[..., None]:
    import llvmlite.binding as llvm

    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    library = builder.export_symbol(symbol).link(_linker(), f"loop.{next(_library_numbers)}")
    function: Any = ctypes.CFUNCTYPE(None, *parameters)(library[symbol])
    function.library = library  # The code lives as long as this does.
    return function  # type: ignore[no-any-return]


def _compile(factory: str, arguments: tuple[str, ...]) -> tuple[str, int, bytes]:
    from lanewise.kernels.cpu import loops

    function = getattr(loops, factory)(*arguments)
    ((signature, compiled),) = function.overloads.items()
    code = _object_file(function.inspect_llvm(signature), optimizes=False)
    return compiled.fndesc.mangled_name, len(signature), code


def _object_file(text: str, optimizes: bool) -> bytes:
    import llvmlite.binding as llvm

    cpu, features = _host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=3, reloc="pic", codemodel="small")
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        if optimizes:
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            module.verify()
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = options.loop_unrolling = False
            with (
                llvm.create_pass_builder(machine, options) as builder,
                builder.getModulePassManager() as passes,
            ):
                passes.run(module, builder)
        return bytes(machine.emit_object(module))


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
