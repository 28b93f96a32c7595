"""PTX loaded on a device. It is parsed only if something is missing from the disk cache."""

import functools
import json
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from lanewise.devices.sim import routines, vector_code
from lanewise.devices.sim.description import Description
from lanewise.devices.sim.launch import KernelLaunch, Loaded
from lanewise.devices.sim.machine import options
from lanewise.devices.sim.machine.memory import AddressSpace, Buffer, SimMemory
from lanewise.devices.sim.machine.streams import SimStream
from lanewise.devices.sim.native import jit, tiers
from lanewise.devices.sim.other_builds import choose_builds
from lanewise.devices.sim.rerun import LaunchWithRerun
from lanewise.devices.sim.runtime.artifacts import REGION_TABLE, CompiledKernel, Manifest, Mode
from lanewise.kernels.compile.cache import digest
from lanewise.kernels.compile.entries import SourceEntry
from lanewise.kernels.compile.numba.index_checks import NumbaEntry
from lanewise.plugin_api import DeviceMemory, KernelEntry, LaunchConfig, LaunchLimits, Module
from lanewise.plugin_api.errors import CompileError, NotFoundError, UnimplementedError

if TYPE_CHECKING:
    from lanewise.devices.sim.children.kernels import Launchable
    from lanewise.devices.sim.source import Source

# From this many threads on, vector code saves more time than it takes to compile.
VECTORIZED_THREADS = 1 << 16
# It also does for a kernel whose few threads have run this many times as many regions.
_REGIONS_PER_THREAD = 16
_PADDED = b"valid, and its local arrays may have padding"
_ONLY_INDICES = options.Options(("index",))


class SimModule(Module):
    def __init__(
        self,
        code: bytes,
        space: AddressSpace,
        limits: LaunchLimits,
        unchecked: "SimModule | None" = None,
        attributes: dict[str, dict[str, int]] | None = None,
    ) -> None:
        """A checked or traced build shares the variables of the usual build, `unchecked`.

        `attributes` has those of the kernels that the driver has handed out, by their symbols.
        """
        self.attributes = {} if attributes is None else attributes
        self.space = space
        self.limits = limits
        self.code = code
        self.card_code: bytes = code if unchecked is None else unchecked.code
        self._builds: dict[str, SimModule] = {}
        self._padded: set[str] = set()
        self._digest = digest([code])
        stored = jit.cached(["manifest", self._digest], lambda: self._source.manifest().to_bytes())
        self._manifest = Manifest.from_bytes(stored)
        self.entry_addresses = self._manifest.entries
        self.heap = space.heap_address() if self._manifest.uses_heap else 0
        self.variables = self._create_variables(unchecked)
        self._addresses = np.array([item.address for item in self.variables.values()], np.int64)
        self.variable_table = self._addresses.ctypes.data

    @functools.cached_property
    def _source(self) -> "Source":
        from lanewise.devices.sim.source import Source

        return Source(self.code.decode(errors="replace"))

    @property
    def files(self) -> dict[int, str]:
        """The source files that the line info names, by their numbers."""
        return self._source.unit.files

    def build_from(self, ptx: str) -> "SimModule":
        """Return another build of this module. All its kernels then share one set of variables."""
        if ptx not in self._builds:
            made = SimModule(ptx.encode(), self.space, self.limits, self, self.attributes)
            self._builds.setdefault(ptx, made)
        return self._builds[ptx]

    @functools.cached_property
    def launchable(self) -> "Launchable":
        from lanewise.devices.sim.children.kernels import Launchable

        return Launchable(self)

    def _create_variables(self, unchecked: "SimModule | None") -> dict[str, SimMemory]:
        created: dict[str, SimMemory] = {}
        if unchecked is not None:
            alike = (v for v in unchecked._manifest.variables if v in self._manifest.variables)
            created = {variable.name: unchecked.variables[variable.name] for variable in alike}
        declared = [item for item in self._manifest.variables if item.name not in created]
        rooms = [variable.size + -variable.size % 256 for variable in declared]
        buffer, offset = Buffer(sum(rooms) + 1), 0
        for variable, room in zip(declared, rooms, strict=True):
            created[variable.name] = self.space.open(buffer, offset, variable.size)
            created[variable.name].all_defined = True
            weakref.finalize(self, self.space.close, created[variable.name]).atexit = False
            offset += room
        for variable in declared:
            data = bytearray.fromhex(variable.initial)
            for place, symbol, addend, byte in variable.relocations:
                address = (addend + (created[symbol].address if symbol else 0)) % (1 << 64)
                whole = address.to_bytes(8, "little")
                written = whole if byte is None else whole[byte : byte + 1]
                data[place : place + len(written)] = written
            created[variable.name].view(0, len(data))[:] = data
        return {variable.name: created[variable.name] for variable in self._manifest.variables}

    def function(self, entry: KernelEntry) -> "SimFunction":
        if entry.symbol not in self._manifest.entries:
            raise _missing("kernel", entry.symbol, list(self._manifest.entries))

        def validate() -> bytes:
            self._source.validate(entry.symbol)
            return _PADDED if self._source.may_have_padding(entry.symbol) else b"valid"

        if jit.cached(["validated", self._digest, entry.symbol], validate) == _PADDED:
            self._padded.add(entry.symbol)
        return SimFunction(self, entry)

    def local_sizes(self, entry: KernelEntry) -> str:
        """Return, as JSON, the sizes of local arrays that only a debug compile can tell."""
        rebuild = entry.traced_ptx if isinstance(entry, SourceEntry) else None
        is_cpp = self.code is self.card_code and not isinstance(entry, NumbaEntry)
        if entry.symbol not in self._padded or not is_cpp or rebuild is None:
            return "[]"
        try:
            ptx = rebuild(False, False)
            return jit.cached(
                ["local sizes", self._digest, entry.symbol, ptx],
                lambda: json.dumps(self._source.local_sizes(entry.symbol, ptx)).encode(),
            ).decode()
        except (CompileError, UnimplementedError):
            return "[]"

    def variable(self, symbol: str) -> DeviceMemory:
        if symbol not in self.variables:
            self._source.validate(symbol)
            raise _missing("variable", symbol, list(self.variables))
        return self.variables[symbol]

    def load(self, symbol: str, mode: Mode, local_sizes: str) -> Loaded:
        stored = jit.cached(
            ["kernel", self._digest, symbol, repr(mode), local_sizes],
            lambda: self._source.compile(symbol, mode, json.loads(local_sizes)).to_bytes(),
        )
        kernel = CompiledKernel.from_bytes(stored)
        listing, regions = jit.Listing.from_bytes(kernel.code), len(kernel.wait_sites)
        imports = functools.partial(_imports, mode, kernel)
        return Loaded(kernel, tiers.Code(listing, REGION_TABLE, regions, imports))


def _imports(mode: Mode, kernel: CompiledKernel) -> dict[str, int]:
    imports = routines.addresses_of(kernel.imports)
    if mode.checks:
        from lanewise.devices.sim.checks.shadow.library import LIBRARY

        imports |= LIBRARY.addresses
    if mode.profiled:
        from lanewise.devices.sim.tools.profiling.tallies import LIBRARY

        imports |= LIBRARY.addresses
    return imports


def _missing(what: str, symbol: str, known: list[str]) -> NotFoundError:
    return NotFoundError(
        f"the module has no {what} {symbol!r}; it has {', '.join(known) or 'none'}"
    )


class SimFunction:
    """An entry, which is compiled for each mode when it is first launched in it."""

    def __init__(self, module: SimModule, entry: KernelEntry) -> None:
        self.module = module
        self.entry = entry
        self.writable = [argument.writable for argument in entry.arguments]
        self.regions_run = 0
        """By all threads of its launches so far. Unlike a time, it does not depend on the host."""
        self.descriptions: dict[LaunchConfig, Description] = {}
        # What `prepare` last chose for a launch that nothing observes, after the options given.
        self._last: tuple[options.Options | None, Any] = None, None
        self._loaded: dict[Mode, Loaded] = {}
        self.other_builds: dict[tuple[bool, str, bool], SimFunction | None] = {}
        self.calls_breakpoint = isinstance(entry, SourceEntry) and entry.calls_breakpoint

    def loaded_for(self, mode: Mode) -> Loaded:
        if (loaded := self._loaded.get(mode)) is None:
            loaded = self._loaded[mode] = self.module.load(
                self.entry.symbol, mode, self._local_sizes
            )
        return loaded

    @functools.cached_property
    def _local_sizes(self) -> str:
        return self.module.local_sizes(self.entry)

    def _choose_lanes(self, config: LaunchConfig, chosen: options.Options) -> tuple[int, str]:
        regions = self.regions_run
        for build in self.other_builds.copy().values():
            regions += build.regions_run if build else 0
        is_heavy = regions >= _REGIONS_PER_THREAD * VECTORIZED_THREADS
        return vector_code.choose_lanes(config, chosen, 0 if is_heavy else VECTORIZED_THREADS)

    def run_with_children(self, launch: KernelLaunch) -> None:
        from lanewise.devices.sim.children.family import Family

        Family(launch, self.module.launchable).run()

    def child_mode(self, root: KernelLaunch, config: LaunchConfig) -> Mode:
        """Return the mode of a launch that descends from `root`. No profile counts a copy."""
        lanes, _ = self._choose_lanes(config, root.options)
        is_own = self.module is root.function.module
        return root.mode._replace(lanes=lanes, profiled=root.mode.profiled and is_own)

    def prepare(
        self,
        config: LaunchConfig,
        parameters: bytes,
        memories: Sequence[DeviceMemory | None] | None,
        stream: SimStream,
    ) -> KernelLaunch:
        """Return a launch. With no `memories`, it finds its blocks from the addresses alone."""
        given = options.current.options
        blocks = None if memories is None else cast(Any, tuple(memories))
        last_given, last = self._last
        coverage = _running_coverage()
        if given is last_given and not coverage:
            build, mode, loaded, chosen = last
            lanes, why_scalar = self._choose_lanes(config, chosen)
            if lanes == mode.lanes:
                vector_code.log_launch(self.entry.name, lanes, why_scalar, loaded.kernel.sites)
                return KernelLaunch(build, mode, loaded, config, parameters, blocks, chosen)
        chosen, traced, checks_indices = given, "", "index" in given.checks
        if coverage or given.breakpoints or self.calls_breakpoint:
            from lanewise.devices.sim.tools.tracing.launches import tracing_of

            traced = tracing_of(self, given, coverage)
        if checks_indices:
            # The `index` check runs other PTX, so it needs no instrumentation from the compiler.
            chosen = options.DEFAULTS if chosen == _ONLY_INDICES else chosen.without("index")
        lanes, why_scalar = self._choose_lanes(config, chosen)
        checks = chosen.checks
        if checks and stream.is_default:
            checks = tuple(name for name in checks if name != "stream")
        mode = Mode(checks, lanes, bool(chosen.profiles), traced, chosen.faults is not None)
        build = self
        if checks_indices or traced:
            build, mode, rerun = choose_builds(self, mode, checks_indices)
            if rerun is not None:
                launch = build, mode, build.loaded_for(mode), config, parameters, blocks, chosen
                return LaunchWithRerun(*rerun, *launch)
        loaded = build.loaded_for(mode)
        vector_code.log_launch(self.entry.name, lanes, why_scalar, loaded.kernel.sites)
        if chosen == options.DEFAULTS and not (traced or self.calls_breakpoint):
            self._last = given, (build, mode, loaded, chosen := options.DEFAULTS)
        return KernelLaunch(build, mode, loaded, config, parameters, blocks, chosen)


def _running_coverage() -> Any:
    """Return the `Coverage` of coverage.py that is measuring, if there is one."""
    owner = getattr(sys.modules.get("coverage"), "Coverage", None)
    return owner and owner.current()
