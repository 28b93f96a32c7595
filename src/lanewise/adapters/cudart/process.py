"""Receives a program's calls from `programs/bridge.c`, and turns their errors into statuses."""

import atexit
import ctypes
import functools
import gc
import os
import re
import signal  # noqa: F401  (Its first import takes over Ctrl-C, which the bridge then undoes.)
import sys
import traceback
from collections.abc import Callable

from lanewise.adapters.cudart import answers, host_lines, host_reads, outcomes, table
from lanewise.adapters.cudart.declarations import library_of, read_header
from lanewise.core.plugins import discovery
from lanewise.devices import sim
from lanewise.devices.sim.driver import streams
from lanewise.devices.sim.driver.errors import Status, status_of
from lanewise.devices.sim.machine import callers, failures
from lanewise.devices.sim.machine.streams import wind_down
from lanewise.devices.sim.tools import environment
from lanewise.plugin_api import errors

_Call = Callable[[int], int]
_ANSWER = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t)

_PER_THREAD_SUFFIX = re.compile(r"_pt(sz|ds)$")
# These need no context, so they still work after a fault.
_SURVIVES_A_FAULT = re.compile(
    r"__cuda(Register|Push|Pop|Get)|nvrtc|.*(GetError|GetStatus|Version|GetProcAddress)"
    r"|cudaGetDevice|cu(da)?Device(Get(Attribute|Name|Count)?$|Reset|PrimaryCtx)|cuCtxDestroy"
)
_WAITS = re.compile(r"Synchronize|Query|Memcpy(?!.*Async)|Free$|Reset|Ctx(Destroy|Release)")
# The statuses of the libraries for a fault, and for what is not simulated.
_LIBRARY_STATUSES = {
    "cublas": (13, 15),
    "cublasLt": (13, 15),
    "curand": (201, 999),
    "cufft": (6, 16),
    "cusolver": (6, 9),
    "nvrtc": (11, 11),
}


class _Bridge(ctypes.Structure):
    _fields_ = (("answer", _ANSWER), ("has_failed", ctypes.c_int))


def start(address: int, is_embedded: bool) -> None:
    """Serve one copy of the bridge. Unless `is_embedded`, a Python program has loaded that."""
    (bridge := _Bridge.from_address(address)).answer = _ANSWER(_answer)
    if is_embedded:
        # The other plugins would add a fifth to the time in which a program starts.
        discovery.load_only(sim.register)
        gc.freeze()
        gc.enable()
        sys.stdout = outcomes.HeldOutput()
        callers.compiled_program = callers.CompiledProgram(host_lines.current, host_lines.resolve)
        environment.start_coverage()
    elif not outcomes.bridges:
        atexit.register(_finish)
    # This also keeps the callback alive.
    outcomes.bridges.append(bridge)


def _end_queued_work() -> None:
    # Programs often end without waiting, and their last kernel may still have to be compiled.
    if wind_down(float(os.environ.get("LANEWISE_EXIT_SECONDS") or 20)):
        outcomes.note(
            "the program has exited with work still queued, which was stopped and is not fully "
            "checked; call cudaDeviceSynchronize before the end"
        )


def _finish() -> None:
    _end_queued_work()
    outcomes.flush_output()
    failures.print_unraised()
    if failures.any_printed:
        outcomes.fail()
    outcomes.list_leaks()


def _begin_exit(_: int) -> int:
    """Let queued work end before the program's destructors have run."""
    _end_queued_work()
    return 0


def _end_exit(_: int) -> int:
    """Python is never finalized, since the program's other threads may still be calling it."""
    _finish()
    atexit._run_exitfuncs()
    return 0


_calls: dict[bytes, _Call] = {
    b"begin_exit": _begin_exit,
    b"end_exit": _end_exit,
    b"watch_host_reads": host_reads.watch,
    b"host_read": host_reads.check,
}


def _answer(name: bytes, arguments: int) -> int:
    try:
        if name not in _calls:
            _calls[name] = _prepare(name.decode())
        return _calls[name](arguments)
    except BaseException as error:
        is_known = isinstance(error, errors.Error)
        outcomes.fail(f"{name.decode()} failed: {error if is_known else traceback.format_exc()}")
        return Status.UNKNOWN


def _prepare(symbol: str) -> _Call:
    library, name = library_of(symbol), _PER_THREAD_SUFFIX.sub("", symbol)
    header = read_header(library)
    if (found := answers.find(library, name)) is None:
        run: _Call = functools.partial(_refuse, name)
    else:
        run = table.bind(found, header, header.prototypes[symbol])
    if name != symbol:
        run = functools.partial(streams.with_per_thread_default, run)
    is_blocked_by_a_fault, waits = not _SURVIVES_A_FAULT.match(name), _WAITS.search(name)
    ends_a_launch = name in ("__cudaLaunchKernel", "cudaLaunchKernel")

    def call(arguments: int) -> int:
        try:
            if is_blocked_by_a_fault and (sticky := outcomes.process.sticky_error):
                return _LIBRARY_STATUSES.get(library, [sticky])[0]
            return run(arguments)
        except errors.Error as error:
            status = _report(error, name, library)
            if library == "cudart" and status != Status.NOT_READY:
                outcomes.thread.last_error = status
            return status
        finally:
            if waits:
                outcomes.release_output()
            elif ends_a_launch:
                host_lines.thread.launch = None

    return call


def _refuse(name: str, arguments: int) -> int:
    raise errors.UnimplementedError(f"the simulator does not have {name}")


def _report(error: errors.Error, name: str, library: str) -> int:
    """Print why a call has failed, and return its status."""
    own = getattr(error, "status", None)
    status = int(own or status_of(error))
    text = "\n".join([getattr(error, "cause", str(error)), *getattr(error, "__notes__", ())])
    if isinstance(error, errors.KernelFault):
        outcomes.fail(text)
        outcomes.process.sticky_error = status
        return _LIBRARY_STATUSES.get(library, [status])[0]
    if isinstance(error, errors.CancelledError) or status == Status.NOT_READY:
        return status
    line = host_lines.resolve(host_lines.current())
    where = "" if line == callers.UNKNOWN else " at {}:{}".format(*line)
    name = (
        "a kernel's launch"
        if name in ("__cudaLaunchKernel", "__cudaPopCallConfiguration")
        else name
    )
    # A card would have done this work, so a program that ignores the error has wrong results.
    is_our_limit = status in (Status.NOT_SUPPORTED, Status.NO_BINARY_FOR_GPU, Status.UNKNOWN)
    (outcomes.fail if is_our_limit else outcomes.note)(f"{name}{where} failed: {text}")
    if library in _LIBRARY_STATUSES and isinstance(own, Status | None):
        return _LIBRARY_STATUSES[library][is_our_limit]
    return status
