"""Generates a folder that looks like CUDA's toolkit, but builds programs for the simulator.

It has NVIDIA's compiler and headers, as links, and our stand-ins under the names of NVIDIA's
libraries. The stand-ins are linked statically, so a program needs no search path. Only one that
opens the driver's library by name still needs the folder.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from lanewise.adapters.cudart import declarations
from lanewise.devices.sim.cards import CARD_VARIABLE, limits_of_card
from lanewise.devices.sim.runtime.state import FILLER
from lanewise.kernels.compile.cache import cache_directory, digest
from lanewise.kernels.compile.cpp.nvcc import Toolkit, find_host_compiler, find_toolkit
from lanewise.kernels.compile.toolkit import installed_versions
from lanewise.plugin_api import LaunchLimits
from lanewise.plugin_api.errors import UnavailableError
from lanewise.programs import stubs, tools

_BRIDGE = Path(__file__).with_name("bridge.c")
_HOST_READS = _BRIDGE.with_name("host_reads.c")
_SOURCES: tuple[Path | str, ...] = (
    _BRIDGE,
    _HOST_READS,
    __file__,
    stubs.__file__,
    tools.__file__,
    declarations.__file__,
)
_DRIVER = "libcuda.so.1"
# Projects link these, but the simulator needs nothing of them.
_EMPTY_LIBRARIES = ("cudadevrt", "culibos", "nvToolsExt")

_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):$(TOP)/bin:
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
SYSTEM_INCLUDES += "-isystem" "$(TOP)/include/cccl" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib"
"""


def simulated_toolkit() -> Path:
    """Return the folder for this Python and the chosen card. Its `bin/nvcc` is the compiler."""
    card = os.environ.get(CARD_VARIABLE)
    limits = limits_of_card(card) if card else LaunchLimits()
    architecture = "{}{}".format(*limits.compute_capability)
    sources = (Path(file).read_bytes() for file in _SOURCES)
    key = digest([sys.executable, *installed_versions(), *sources])
    folder = cache_directory().absolute() / "toolkits" / f"sm_{architecture}-{key[:16]}"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            real = find_toolkit()
            _add_programs(draft, folder, real, architecture)
            _add_libraries(draft, folder, real)
            draft.rename(folder)
    except OSError as error:
        # Another process of a parallel build may have made it meanwhile.
        if not folder.is_dir():
            raise UnavailableError(
                f"cannot make the toolkit in {folder.parent} ({error}); "
                "set LANEWISE_CACHE_DIR to a folder that can be written"
            ) from None
    return folder


def toolkit_inputs(folder: Path) -> list[Path]:
    """Return files that change when `simulated_toolkit` would give another folder."""
    # These two are links into NVIDIA's toolkit. The folder itself may have been made just now.
    links = folder / "libexec/nvcc", folder / "include/cuda_runtime_api.h"
    return [*(Path(file) for file in _SOURCES), *links, find_host_compiler()]


def stand_in_libraries(folder: Path) -> list[str]:
    """Return the libraries of a generated toolkit, which are those whose headers are installed."""
    return [name for name in declarations.LIBRARIES if (folder / "lib" / f"{name}.o").exists()]


def _add_programs(draft: Path, folder: Path, real: Toolkit, architecture: str) -> None:
    """NVIDIA's nvcc is linked in libexec/, where it finds our profile and our two tools."""
    for name in ("bin", "libexec"):
        (draft / name).mkdir()
    (draft / "include").symlink_to(real.include)
    (draft / "nvvm").symlink_to(real.root / "nvvm")
    for name in ("cudafe++", "ptxas", "bin2c", "cuobjdump", "crt"):
        if (program := real.nvcc.with_name(name)).exists():
            (draft / "bin" / name).symlink_to(program)
    (draft / "libexec/crt").symlink_to(real.nvcc.with_name("crt"))
    (draft / "libexec/nvcc").symlink_to(real.nvcc)
    (draft / "libexec/nvcc.profile").write_text(_PROFILE)
    shutil.copy(tools.__file__, draft / "libexec")
    python = [sys.executable, "-I", "-S", str(folder / "libexec/tools.py")]
    scripts = {
        name: shlex.join([*python, name, architecture]) + ' "$@"'
        for name in ("nvcc", "fatbinary", "nvlink")
    }
    for name, command in (scripts | {"__nvcc_device_query": f"echo {architecture}"}).items():
        (draft / "bin" / name).write_bytes(os.fsencode(f"#!/bin/sh\nexec {command}\n"))
        (draft / "bin" / name).chmod(0o755)


def _add_libraries(draft: Path, folder: Path, real: Toolkit) -> None:
    """Each library is a linker script that names objects, so its place in a command is free."""
    (lib := draft / "lib").mkdir()
    (draft / "lib64").symlink_to("lib")
    (lib / "stubs").symlink_to(".")
    driver = str(folder / "driver" / _DRIVER)
    paths = {"PYTHON": sys.executable, "LIBPYTHON": _libpython(), "DRIVER": driver}
    macros = [f"#define {name} {tools.c_string(os.fsencode(x))}\n" for name, x in paths.items()]
    _compile("".join([*macros, _BRIDGE.read_text()]), lib / "bridge.o", real)
    scripts = dict.fromkeys(_EMPTY_LIBRARIES, "/* The simulator needs nothing of this library. */")
    _compile(
        f"#define FILLER {FILLER}\n{_HOST_READS.read_text()}", lib / "host_reads.o", real, "-O2"
    )
    for name, library in declarations.LIBRARIES.items():
        if (real.include / library.headers[0]).exists():
            _compile(stubs.stub_source(name), lib / f"{name}.o", real)
    for name in ("host_reads", *stand_in_libraries(draft)):
        objects = " ".join(f'"{folder}/lib/{each}.o"' for each in (name, "bridge"))
        scripts[name] = f"INPUT({objects} -ldl -lpthread)"
    (draft / "driver").mkdir()
    shared = ["-shared", "-Xlinker", "-Bsymbolic", "-Xlinker", f"-soname={_DRIVER}"]
    inputs = [str(lib / "cuda.o"), str(lib / "bridge.o"), "-ldl", "-lpthread"]
    _run_host_compiler([*shared, *inputs], draft / "driver" / _DRIVER)
    for name, script in scripts.items():
        for file in (f"lib{name}.so", f"lib{name}.a", f"lib{name}_static.a"):
            (lib / file).write_bytes(os.fsencode(f"{script}\n"))


def _libpython() -> str:
    folders = [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    for folder in folders:
        for path in [Path(folder, name), *Path(folder).glob(f"*-linux-gnu/{name}")]:
            if path.exists():
                return str(path)
    raise UnavailableError(
        f"programs reach the simulator through {name}, which this Python lacks; install it (on "
        f"Debian and Ubuntu: apt install {name.removesuffix('.so.1.0')}), or use another Python"
    )


def _compile(source: str, target: Path, real: Toolkit, *options: str) -> None:
    flags = ["-x", "c", "-std=gnu11", "-D_GNU_SOURCE", "-fPIC", "-w", f"-I{real.include}"]
    _run_host_compiler([*flags, *options, "-c", "-"], target, source)


def _run_host_compiler(arguments: list[str], target: Path, source: str = "") -> None:
    command = [str(find_host_compiler()), *arguments, "-o", str(target)]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    if done.returncode:
        log = done.stderr.decode(errors="replace")
        raise UnavailableError(f"the host compiler cannot build {target.name}:\n{log}")
