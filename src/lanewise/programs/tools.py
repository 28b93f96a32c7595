"""Stands in for three programs of CUDA's toolkit: `tools.py nvcc|fatbinary|nvlink ARCH ARGS`.

`nvcc` runs NVIDIA's, and asks it for PTX of one architecture. That in turn calls the other two,
which put the PTX into the program as plain text. ARCH is the simulated card's, such as 90.

A copy of this file is run several times in each build, so it imports nothing of lanewise.
"""

import os
import re
import sys
from pathlib import Path

HEADING = "// Built by lanewise. Assembler options:"
_OLDEST = 75

_ARCHITECTURE_OPTIONS = ("-arch", "--gpu-architecture", "-gencode", "--generate-code")
_CODE_OPTIONS = ("-code", "--gpu-code")
# The value of each of these is another program's option, and may look like one of nvcc's.
_FORWARDING_OPTION = re.compile(r"-X[a-z]+|--[a-z]+-options")
# Link-time optimization makes no PTX, and a debug build makes very slow PTX.
_DROPPED = ("-dlto", "--dlink-time-opt", "-lto", "--lto", "-gen-opt-lto", "--gen-opt-lto")
_DROPPED_DEBUG = ("-G", "--device-debug")
# Our own option asks for one all the same, since a breakpoint needs it to show variables.
DEBUG = "--lanewise-debug"
# This one makes host code tell `host_reads.c` of its loads. An optimizer would invent some.
CHECK_HOST = "--lanewise-check-host"
_HOST_HOOKS = (
    "-Xcompiler=-fsanitize=thread,-U__SANITIZE_THREAD__,-O0,-Wno-unknown-warning-option,-Wno-tsan"
)
# These let a report say where a kernel was launched. addr2line misreads the DWARF 5 of clang.
_HOST_LINES = "-Xcompiler=-gdwarf-4,-g1"
_COMPILES_ONLY = ("-c", "--compile", "-dc", "--device-c", "-dw", "--device-w")


def choose_architecture(requests: list[str], card: int) -> str:
    """Return the newest requested architecture that the card can run, or else the card's own."""
    if not requests:
        return str(_OLDEST)
    found = (re.search(r"(?:compute|sm|lto)_(\d+)([af]?)", request) for request in requests)
    # "native" and "all" have no number. A suffix asks for the features of that card alone.
    named = [(int(match[1]), match[2]) if match else (card, "") for match in found]
    number, suffix = max((each for each in named if each[0] <= card), default=(card, ""))
    return f"{max(number, _OLDEST)}{suffix if number == card else ''}"


def nvcc_arguments(arguments: list[str], card: int) -> list[str]:
    """Return a command line that makes only PTX with line info, and otherwise does the same."""
    kept, requests, rest = [], [], iter(arguments)
    for argument in rest:
        name, equals, value = argument.partition("=")
        if name in _ARCHITECTURE_OPTIONS:
            requests.append(value if equals else next(rest, ""))
        elif name in _CODE_OPTIONS:
            if not equals:
                next(rest, "")
        elif CHECK_HOST in arguments and re.fullmatch(r"-O\d?|--optimize", name):
            if argument in ("-O", "--optimize"):
                next(rest, "")
        elif _FORWARDING_OPTION.fullmatch(argument):
            kept += [argument, next(rest, "")]
        elif argument in ("-cubin", "--cubin"):
            kept += ["-fatbin", *_cubin_name(arguments)]
        elif argument not in (*_DROPPED, *_DROPPED_DEBUG, DEBUG, CHECK_HOST):
            kept.append(argument)
    chosen = choose_architecture(requests, card)
    host_lines = [] if any(re.match(r"-g\d?$|--debug$", x) for x in kept) else [_HOST_LINES]
    target = f"-gencode=arch=compute_{chosen},code=compute_{chosen}"
    device_lines = "-G" if DEBUG in arguments else "-lineinfo"
    return [target, device_lines, *host_lines, *kept, *_host_hooks(arguments)]


def _host_hooks(arguments: list[str]) -> list[str]:
    """A link must not get the compiler's option, which would bring in the sanitizer's library."""
    if CHECK_HOST not in arguments:
        return []
    if any(argument in _COMPILES_ONLY for argument in arguments):
        return [_HOST_HOOKS]
    if any(argument.endswith((".cu", ".cpp", ".cc", ".cxx", ".c")) for argument in arguments):
        sys.exit(f"lanewise: with {CHECK_HOST}, compile with -c and then link in a second command")
    return ["-lhost_reads"]


def _cubin_name(arguments: list[str]) -> list[str]:
    sources = [Path(argument) for argument in arguments if argument.endswith(".cu")]
    is_named = any(argument.partition("=")[0] in ("-o", "--output-file") for argument in arguments)
    return [] if is_named or len(sources) != 1 else ["-o", f"{sources[0].stem}.cubin"]


def nvcc(arguments: list[str], card: int) -> None:
    here = Path(__file__).parent
    # Our libraries come first, in case the project names the folder of a real toolkit.
    command = [str(here / "nvcc"), f"-L{here.parent / 'lib'}", *nvcc_arguments(arguments, card)]
    os.execv(command[0], command)


def _value(arguments: list[str], option: str) -> str | None:
    return next((x.partition("=")[2] for x in arguments if x.startswith(f"{option}=")), None)


def c_string(data: bytes) -> str:
    """Return a C literal of any bytes."""
    escaped = re.sub(rb'[^\t -~]|["\\?]', lambda found: b"\\%03o" % found[0][0], data)
    return f'"{escaped.decode()}"'


def fatbinary(arguments: list[str], card: int) -> None:
    """Write PTX where nvcc expects a fat binary, or the C source that embeds one."""
    images = (re.match(r"--image3=kind=ptx,sm=(\d+)\w*,file=(.*)", x) for x in arguments)
    files = {int(image[1]): Path(image[2]) for image in images if image}
    image = b""
    if files:
        limit = re.search(r"-maxrregcount[= ]+(\d+)", _value(arguments, "--cmdline") or "")
        heading = f"{HEADING} -maxrregcount={limit[1]}\n" if limit else f"{HEADING}\n"
        newest = max((number for number in files if number <= card), default=min(files))
        image = heading.encode() + files[newest].read_bytes()
    if path := _value(arguments, "--create"):
        # Programs read this file and pass it on with no size.
        Path(path).write_bytes(image + b"\0")
    if path := _value(arguments, "--embedded-fatbin"):
        Path(path).write_text(_embedding(image, arguments))
        # nvcc removes this file afterwards.
        Path(path.removesuffix(".c")).touch()


def _embedding(image: bytes, arguments: list[str]) -> str:
    """Return the definitions that CUDA's crt/host_runtime.h and crt/link.stub expect."""
    is_link = "-link" in arguments
    name = "static const __fatBinC_Wrapper_t __fatDeviceText"
    if "--device-c" in arguments:
        name = 'extern "C" const __fatBinC_Wrapper_t __FATIDNAME(__NV_MODULE_ID)'
    version, parts = (2, "__cudaPrelinkedFatbins") if is_link else (1, "0")
    return (
        "#pragma GCC system_header\n"
        "#include <fatbinary_section.h>\n"
        f"static const char __lanewise_ptx[] __attribute__((aligned(8))) = {c_string(image)};\n"
        f"{name} = {{FATBINC_MAGIC, {version}, (const unsigned long long*)__lanewise_ptx, "
        f"(void*){parts}}};\n"
    )


def nvlink(arguments: list[str], card: int) -> None:
    """List the relocatable modules for crt/link.stub. Their PTX is joined when it is loaded."""
    wanted: dict[bytes, None] = {}
    linked_already = set()
    for path in _link_inputs(arguments):
        data = path.read_bytes()
        wanted |= dict.fromkeys(re.findall(rb"__cudaRegisterLinkedBinary(_\w+)\0", data))
        linked_already.update(re.findall(rb"def (_\w+)\0", data))
    modules = [module.decode() for module in wanted if module not in linked_already]
    lines = [f"#define NUM_PRELINKED_OBJECTS {len(modules)}"]
    lines += (f"DEFINE_REGISTER_FUNC({module})" for module in modules)
    if listing := _value(arguments, "--register-link-binaries"):
        Path(listing).write_text("\n".join([*lines, ""]))


def _link_inputs(arguments: list[str]) -> list[Path]:
    """Return the objects and the static libraries. A shared library has been linked by itself."""
    folders = [Path(x[2:]) for x in arguments if x.startswith("-L")]
    paths = [Path(x) for x in arguments if not x.startswith("-") and ".so" not in Path(x).suffixes]
    for name in (x[2:] for x in arguments if x.startswith("-l")):
        files = (folder / f"lib{name}{suffix}" for folder in folders for suffix in (".so", ".a"))
        if (first := next(filter(Path.exists, files), None)) and first.suffix == ".a":
            paths.append(first)
    return [path for path in paths if path.is_file()]


if __name__ == "__main__":
    tools = {tool.__name__: tool for tool in (nvcc, fatbinary, nvlink)}
    tools[sys.argv[1]](sys.argv[3:], int(sys.argv[2]))
