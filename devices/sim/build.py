"""Compiles one entry, from its tree to an object file and what a launch must know about it."""

from collections.abc import Sequence

from lanewise.devices.sim.compiler.instructions.matrix.accumulators import PendingAccumulators
from lanewise.devices.sim.compiler.lower import lower_functions
from lanewise.devices.sim.compiler.lowering.emitter import Emitter, stack_stride
from lanewise.devices.sim.compiler.lowering.flow import Flow
from lanewise.devices.sim.compiler.lowering.layout import Layout
from lanewise.devices.sim.compiler.lowering.local_arrays import LocalSize, skew_of
from lanewise.devices.sim.compiler.lowering.observer import Observer, Observers
from lanewise.devices.sim.compiler.lowering.pieces import Effect, Piece
from lanewise.devices.sim.compiler.regions import RegionWriter
from lanewise.devices.sim.native import jit
from lanewise.devices.sim.runtime.artifacts import Call, CompiledKernel, Counted, Mode, Site, Trace
from lanewise.kernels.compile.ptx.sources import source_line
from lanewise.kernels.compile.ptx.syntax import PTX_FILE, Instruction, Unit

# In lines of IR. Vector code for more than this takes longer to compile than it is likely to save.
LARGEST_VECTORIZED = 20_000
# In lines of the finished IR. A mix of vector and scalar code needs LLVM's slower passes.
_LARGEST_PARTLY_VECTORIZED = 60_000
# The draft of a larger region could overflow the host's stack.
_LARGEST_DRAFTED_REGION = 400_000
_PLAIN_MULTIPLY_ADDS = ("fma.rn.f32", "fma.rn.ftz.f32")
_TOO_LARGE = "the kernel is so large that compiling vector code would cost more than it saves"


def compile_kernel(
    unit: Unit, symbol: str, mode: Mode, local_sizes: Sequence[LocalSize]
) -> CompiledKernel:
    layout = Layout(unit, unit.functions[symbol], bool(mode.checks), local_sizes)
    e = Emitter(layout, mode)
    cell_sizes, traits, counted, trace = _attach_observers(e)
    lower_functions(e)
    if mode.lanes and sum(map(_vector_cost, e.effects)) > LARGEST_VECTORIZED:
        return _too_large_for_vectors(unit, symbol, mode, local_sizes)
    writer = RegionWriter(e, flow := Flow(e))
    writer.write()
    all_vectorized = bool(mode.lanes) and not writer.not_vectorized
    scalar_sites = dict.fromkeys(_scalar_site(layout, *item) for item in writer.not_vectorized)
    calls = [_call(e, piece, writer.states) for piece in flow.order if piece.callees]
    shape = layout.entry.directives.get("reqnctapercluster")
    text = "\n".join(e.definitions.values())
    if mode.lanes and not all_vectorized and text.count("\n") > _LARGEST_PARTLY_VECTORIZED:
        return _too_large_for_vectors(unit, symbol, mode, local_sizes)
    largest = max(part.count("\n") for part in e.definitions.values())
    # Vector code is for launches that are known to be long.
    draft = None if mode.lanes or largest > _LARGEST_DRAFTED_REGION else text
    listing = jit.Listing.of(text, jit.TIDIED if all_vectorized else jit.OPTIMIZED, draft)
    return CompiledKernel(
        code=listing.to_bytes(),
        entry_state=writer.states[e.starts[layout.entry]],
        frame_bytes=writer.frame_bytes,
        exchange_words=e.exchange_words,
        has_collectives=any(head.after_collective for head in writer.states),
        has_async_copies=layout.has_async_copies,
        stack_bytes=stack_stride(layout),
        functions=[function.name for function in layout.callees],
        recursive_frames={item.name: layout.frame_bytes[item] for item in layout.recursive},
        uses_clusters=layout.uses_clusters,
        cluster=[*shape, 1, 1][:3] if shape else [],
        calls_device_runtime=layout.calls_device_runtime,
        has_alloca=bool(layout.allocating),
        parameter_bytes=layout.parameter_bytes,
        static_shared_bytes=layout.static_shared_bytes,
        shared=[(variable.name, variable.size) for variable in layout.shared],
        locals=[(item.name, item.size - skew_of(item), skew_of(item)) for item in layout.locals],
        sites=[*e.sites, *scalar_sites],
        wait_sites=[head.wait_site for head in writer.states],
        cell_sizes=cell_sizes,
        traits=traits,
        counted=counted,
        imports=list(e.imports),
        trace=trace,
        frames=list(e.frames.numbers),
        calls=calls,
        stack_room=layout.stack_bytes,
    )


def _too_large_for_vectors(
    unit: Unit, symbol: str, mode: Mode, local_sizes: Sequence[LocalSize]
) -> CompiledKernel:
    kernel = compile_kernel(unit, symbol, mode._replace(lanes=0), local_sizes)
    first = next(iter(unit.functions[symbol].instructions()))
    kernel.sites.append(Site("scalar", _TOO_LARGE, *source_line(unit, first)))
    return kernel


def _vector_cost(effect: Effect) -> int:
    """Most lines of a float32 multiply-add only settle its NaN, and in a long sum they drop out."""
    op = effect.instruction
    return 1 if op is not None and op.name in _PLAIN_MULTIPLY_ADDS else effect.cost


def _call(e: Emitter, piece: Piece, states: dict[Piece, int]) -> Call:
    """Describe the call that ends a piece."""
    resume = piece.successors[0]
    op = [*piece.origins.values()][-1] if piece.origins else resume.origins[0]
    frame, callees = e.frames.number_of(op, piece.function), [x.name for x in piece.callees]
    return Call(callees, frame, states[resume], e.layout.frame_bytes[piece.function])


def _scalar_site(layout: Layout, instruction: Instruction | None, reason: str) -> Site:
    """Return the record of why a region stays scalar."""
    if instruction is None:
        return Site("scalar", f"a function's start or end {reason}", PTX_FILE, layout.entry.line)
    return Site("scalar", f"{instruction.name} {reason}", *source_line(layout.unit, instruction))


def _attach_observers(e: Emitter) -> tuple[dict[str, int], int, list[Counted], Trace]:
    """Return the checks' cell sizes and traits, and the tables that lowering fills for tools."""
    observers: list[Observer] = []
    cell_sizes, traits, counted, trace = {}, 0, [], Trace([], 0, [], [])
    if e.mode.traced:
        from lanewise.devices.sim.tools.tracing.instrument import tracer_for

        observers.append(tracer := tracer_for(e))
        trace = tracer.trace
    if e.mode.checks:
        from lanewise.devices.sim.checks.instrumentation.instrument import Instrumenter

        observers.append(instrumenter := Instrumenter(e))
        observers += instrumenter.companions()
        cell_sizes, traits = instrumenter.cell_sizes, instrumenter.traits
    if e.mode.profiled:
        from lanewise.devices.sim.tools.profiling.instrument import Counter

        observers.append(counter := Counter(e))
        counted = counter.counted
    if (accumulators := PendingAccumulators(e)).is_needed:
        observers.append(accumulators)
    if e.mode.keeps_going:
        from lanewise.devices.sim.tools.recovery.instrument import Recovery

        e.observer = Recovery(e, observers)
    elif observers:
        e.observer = Observers(observers)
    return cell_sizes, traits, counted, trace
