"""A module's parsed PTX. Each kernel is validated and compiled on its own, when it is needed."""

from collections.abc import Sequence
from typing import Any

from lanewise.devices.sim.build import compile_kernel
from lanewise.devices.sim.compiler.instructions import validate
from lanewise.devices.sim.compiler.instructions.table import raise_recorded
from lanewise.devices.sim.compiler.lowering.local_arrays import LocalSize
from lanewise.devices.sim.runtime import addresses
from lanewise.devices.sim.runtime.artifacts import CompiledKernel, Manifest, Mode, ModuleVariable
from lanewise.devices.sim.runtime.device_calls import PREFIX
from lanewise.kernels.compile.ptx.parser import parse
from lanewise.kernels.compile.ptx.syntax import Relocation

_HEAP_FUNCTIONS = ("malloc", "free", f"{PREFIX}Malloc", f"{PREFIX}Free")

# The functions of CUDA's device runtime that numba's `grid.sync()` calls. What the blocks add to
# the counter sums to 2**31, so its top bit flips when the last block arrives.
_GRID_SYNC = """
.func (.param .b64 handle) cudaCGGetIntrinsicHandle(.param .b32 scope) {
    .reg .b32 low, high;
    .reg .b64 both;
    mov.u32 high, %envreg1;
    mov.u32 low, %envreg2;
    mov.b64 both, {low, high};
    st.param.b64 [handle], both;
}
.func (.param .b32 status) cudaCGSynchronize(.param .b64 handle, .param .b32 flags) {
    .reg .b32 a, b, share, old;
    .reg .b64 counter;
    .reg .pred p;
    barrier.sync 0;
    lop3.b32 a, %tid.x, %tid.y, %tid.z, 0xFE;
    setp.ne.u32 p, a, 0;
    @p bra done;
    mul.lo.u32 a, %nctaid.x, %nctaid.y;
    mul.lo.u32 a, a, %nctaid.z;
    sub.u32 a, 0x80000001, a;
    lop3.b32 b, %ctaid.x, %ctaid.y, %ctaid.z, 0xFE;
    setp.eq.u32 p, b, 0;
    selp.u32 share, a, 1, p;
    ld.param.b64 counter, [handle];
    atom.add.release.gpu.u32 old, [counter+4], share;
poll:
    ld.acquire.gpu.u32 a, [counter+4];
    xor.b32 a, a, old;
    setp.ge.s32 p, a, 0;
    @p bra poll;
done:
    barrier.sync 0;
    st.param.b32 [status], 0;
}
"""


class Source:
    def __init__(self, text: str) -> None:
        self.unit = parse(text)
        wanted = self.unit.functions.get("cudaCGGetIntrinsicHandle")
        if wanted is not None and not wanted.is_defined:
            self.unit = parse(text + _GRID_SYNC)
        raise_recorded(self.unit.error)
        self._has_local_memory = ".local" in text
        self._validated: set[str] = set()

    def manifest(self) -> Manifest:
        variables = [
            ModuleVariable(
                name, item.size, item.initial.hex(), [*map(self._link, item.relocations)]
            )
            for name, item in self.unit.variables.items()
        ]
        functions = {name: index for index, name in enumerate(self.unit.functions)}
        entries = {name: addresses.function_address(functions[name]) for name in self.unit.entries}
        return Manifest(entries, variables, any(name in functions for name in _HEAP_FUNCTIONS))

    def _link(self, relocation: Relocation) -> tuple[int, str | None, int, int | None]:
        offset, symbol, addend, byte = relocation
        if symbol in self.unit.variables:
            return relocation
        address = addresses.function_address(list(self.unit.functions).index(symbol))
        return offset, None, address + addend, byte

    def validate(self, symbol: str) -> None:
        """Raise if the simulator cannot run the kernel, or cannot create the variable, `symbol`."""
        found = self.unit.symbols.get(symbol)
        if symbol in self.unit.functions and symbol not in self._validated:
            validate(self.unit, self.unit.functions[symbol])
            self._validated.add(symbol)
        elif found is not None and symbol not in self.unit.variables:
            raise_recorded(found.error)

    def compile(
        self, symbol: str, mode: Mode, local_sizes: Sequence[Sequence[Any]] = ()
    ) -> CompiledKernel:
        self.validate(symbol)
        return compile_kernel(self.unit, symbol, mode, [LocalSize(*each) for each in local_sizes])

    def may_have_padding(self, symbol: str) -> bool:
        if not self._has_local_memory:
            return False
        from lanewise.devices.sim.local_sizes import may_have_padding

        return may_have_padding(self.unit, symbol)

    def local_sizes(self, symbol: str, debug_ptx: str) -> list[LocalSize]:
        from lanewise.devices.sim.local_sizes import declared_sizes

        debug = parse(debug_ptx)
        return list(declared_sizes(self.unit, debug, symbol)) if symbol in debug.entries else []
