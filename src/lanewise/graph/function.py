"""`lw.function`: traces a Python function once for each signature, and runs the graph."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from lanewise.core.dims import Dim, Unknowns, substitute
from lanewise.core.dispatch import apply
from lanewise.core.locks import fork_safe_lock
from lanewise.core.observing import observers
from lanewise.core.tensor import Tensor
from lanewise.core.thread_state import state
from lanewise.core.traced import TracedStorage
from lanewise.core.user_warnings import users_line, warn
from lanewise.graph.callee import Callee
from lanewise.graph.optimizing import Step, check_passes, explain
from lanewise.graph.settings import Settings, chosen_engine
from lanewise.graph.signatures import Arguments, InputSignature, Sharing, sharing
from lanewise.graph.structure import Structure, flatten, unflatten
from lanewise.graph.trace import Trace, isolated
from lanewise.plugin_api import Graph
from lanewise.plugin_api.errors import ArgumentTypeError, RetracingWarning, TracingError

_MAX_SIGNATURES = 1024
_SUSPICIOUSLY_MANY_TRACES = 64
_OUTPUT = object()


@dataclass(slots=True)
class _Entry:
    """One trace. In `results`, the leaves of what the function returned, tensors are `_OUTPUT`."""

    callee: Callee
    captured: list[Tensor]
    structure: Structure
    results: list[Any]
    sharing: Sharing
    unknowns: Unknowns | None = None
    general: Graph | None = None
    """The graph with unknown sizes that this one was made from."""
    by_sharing: dict[Sharing, "_Entry"] = field(default_factory=dict)


class Function:
    """What `lw.function` returns. Call it as the Python function."""

    def __init__(
        self,
        function: Callable[..., Any],
        input_signature: Sequence[Any] | None,
        settings: Settings,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.python_function = function
        self.trace_count = 0
        """How many times the Python function has been run to trace it."""
        self._name: str = getattr(function, "__name__", "function").strip("<>")
        self._declared = None if input_signature is None else InputSignature(input_signature)
        self._settings = settings
        self._entries: dict[Hashable, _Entry] = {}
        self._general: dict[Hashable, list[_Entry]] = {}
        self._lock = fork_safe_lock()

    def __repr__(self) -> str:
        return f"<Function {self._name}>"

    def __reduce__(self) -> str:
        """As a Python function, it is pickled by name and is its own copy."""
        return getattr(self, "__qualname__", self._name)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if state.trace is not None:
            return self._call_in_a_trace(args, kwargs)
        entry, inputs = self._find(args, kwargs)
        callee = entry.callee
        is_watched = state.interceptors or observers
        outputs = apply(callee, inputs) if is_watched else callee.executable.run(inputs)
        if entry.structure is None and outputs:
            return outputs[0]
        fresh = iter(outputs)
        return unflatten(
            entry.structure, [next(fresh) if x is _OUTPUT else x for x in entry.results]
        )

    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        """Return the graph for these arguments as it was traced. Nothing runs."""
        entry = self._find(args, kwargs)[0]
        return entry.general or entry.callee.graph

    def graph(self, *args: Any, **kwargs: Any) -> Any:
        """Return the optimized `Graph` for these arguments, or another engine's program."""
        callee = self._find(args, kwargs)[0].callee
        return callee.optimized if self._settings.engine is None else callee.executable

    def explain(self, *args: Any, **kwargs: Any) -> list[Step]:
        """Optimize the graph for these arguments, and return it after each pass."""
        graph = self._find(args, kwargs)[0].callee.graph
        with isolated():
            return explain(graph, self._settings)

    def _call_in_a_trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if state.trace.settings.engine is not self._settings.engine:
            raise TracingError(
                f"at {users_line()}: {self._name} and {state.trace.name} were made for different "
                "tracing engines; call its python_function, or make both under one engine"
            )
        arguments = self._arguments(args, kwargs)
        args, kwargs = unflatten(arguments.structure, arguments.leaves)
        if self._declared is not None:
            self._declared.unknown_axes(self._name, args)
        return self.python_function(*args, **kwargs)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs and self._declared is not None:
            bound = inspect.signature(self.python_function).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        return Arguments(args, kwargs)

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Entry, Sequence[Any]]:
        """Return the trace for a call, and all its inputs."""
        key: list[Any] = [state.device, state.placement]
        tensors: Sequence[Tensor] = args
        arguments = None
        for x in args:
            if type(x) is not Tensor:
                break
            key.append(x.layout)
        if kwargs or len(key) != len(args) + 2:
            arguments = self._arguments(args, kwargs)
            tensors, key[2:] = arguments.tensors, [arguments.key()]
        entry = self._entries.get(tuple(key))
        if entry is None:
            entry = self._add(tuple(key), arguments or Arguments(args, kwargs))
        if entry.callee.written:
            entry = self._for_sharing(entry, tensors, args, kwargs)
        return entry, [*tensors, *entry.captured] if entry.captured else tensors

    def _for_sharing(
        self, entry: _Entry, tensors: Sequence[Tensor], args: Any, kwargs: dict[str, Any]
    ) -> _Entry:
        """A function that writes to its inputs is traced for each way in which they overlap."""
        found = sharing([*tensors, *entry.captured], entry.callee.written, self._name)
        if found == entry.sharing:
            return entry
        with self._lock:
            if found not in entry.by_sharing:
                if len(entry.by_sharing) >= _MAX_SIGNATURES:
                    entry.by_sharing.clear()
                entry.by_sharing[found] = self._trace(self._arguments(args, kwargs), {})
            return entry.by_sharing[found]

    def _add(self, key: Hashable, arguments: Arguments) -> _Entry:
        for x in arguments.tensors:
            if isinstance(x.storage, TracedStorage):
                x.storage.refuse_as_foreign()
        with self._lock:
            if key not in self._entries:
                entry = self._make(arguments)
                if len(self._entries) >= _MAX_SIGNATURES:
                    del self._entries[next(iter(self._entries))]
                self._entries[key] = entry
            return self._entries[key]

    def _make(self, arguments: Arguments) -> _Entry:
        args = unflatten(arguments.structure, arguments.leaves)[0]
        unknown = self._declared.unknown_axes(self._name, args) if self._declared else {}
        if not any(map(any, unknown.values())):
            return self._trace(arguments, {})
        outlines, sizes = [], []
        for x in arguments.tensors:
            pairs = list(zip(x.shape, unknown.get(id(x), ()), strict=False))
            known = tuple(None if is_unknown else size for size, is_unknown in pairs)
            outlines.append((x.device, x.dtype, known) if pairs else x.layout)
            sizes += [size for size, is_unknown in pairs if is_unknown]
        key = (state.device, state.placement, arguments.key(outlines))
        if len(self._general) >= _MAX_SIGNATURES:
            self._general.clear()
        candidates = self._general.setdefault(key, [])
        for general in candidates:
            if entry := self._specialized(general, arguments.tensors, sizes):
                return entry
        candidates[:] = [self._trace(arguments, unknown), *candidates[:_SUSPICIOUSLY_MANY_TRACES]]
        entry = self._specialized(candidates[0], arguments.tensors, sizes)
        assert entry is not None
        return entry

    def _specialized(
        self, general: _Entry, tensors: Sequence[Tensor], sizes: Sequence[int]
    ) -> _Entry | None:
        """Return a trace with unknown sizes for these sizes, if it serves them."""
        inputs, callee = [*tensors, *general.captured], general.callee
        numbers = general.unknowns and general.unknowns.solve(sizes)
        if not numbers or sharing(inputs, callee.written, self._name) != general.sharing:
            return None

        def number_of(size: Dim) -> Any:
            return numbers[size.index] if size.unknowns is general.unknowns else size.hint

        sized = callee.retraced(self._name, lambda xs: callee.inline(xs, number_of), inputs)
        results = substitute(general.results, number_of)
        return replace(general, callee=sized, results=results, general=callee.graph, by_sharing={})

    def _trace(self, arguments: Arguments, unknown: Mapping[int, Sequence[bool]]) -> _Entry:
        self.trace_count += 1
        if self.trace_count == _SUSPICIOUSLY_MANY_TRACES:
            warn(
                f"{self._name} has been traced {self.trace_count} times. Pass numbers that change "
                "as tensors, and declare sizes that change as None in input_signature",
                RetracingWarning,
            )
        trace = Trace(self._name, self._settings)
        leaves = [
            trace.parameter(name, x, unknown.get(id(x), ())) if isinstance(x, Tensor) else x
            for name, x in zip(arguments.names(self.python_function), arguments.leaves, strict=True)
        ]
        args, kwargs = unflatten(arguments.structure, leaves)
        with isolated(trace):
            results, structure = flatten(self.python_function(*args, **kwargs))
        callee = Callee(trace.finish([x for x in results if isinstance(x, Tensor)]), self._settings)
        results = [_OUTPUT if isinstance(x, Tensor) else x for x in results]
        shared = sharing([*arguments.tensors, *trace.captured], callee.written, self._name)
        return _Entry(callee, trace.captured, structure, results, shared, trace.unknowns)


class _Method:
    """A `Function` of a class, bound to an instance, which is a static argument."""

    def __init__(self, function: Function, instance: Any) -> None:
        self._function = function
        self._instance = instance

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._function, name)
        return functools.partial(member, self._instance) if callable(member) else member


@overload
def function(
    fn: Callable[..., Any],
    /,
    *,
    input_signature: Sequence[Any] | None = None,
    passes: Mapping[str, bool] | None = None,
    strict: bool = False,
) -> Function: ...
@overload
def function(
    *,
    input_signature: Sequence[Any] | None = None,
    passes: Mapping[str, bool] | None = None,
    strict: bool = False,
) -> Callable[[Callable[..., Any]], Function]: ...
def function(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    input_signature: Sequence[Any] | None = None,
    passes: Mapping[str, bool] | None = None,
    strict: bool = False,
) -> Any:
    """Return `fn` as a function that is traced, optimized and fused. Also a decorator.

    Tensors and other arrays among the arguments are inputs; other arguments are static, so each
    value is traced anew. `input_signature` declares the first arguments, with None for a size that
    may change. `passes` turns passes and optimizers on or off by name, as in `{"fusion": False}`.
    With `strict`, an optimizer's failure is an error and not a warning.
    """
    settings = Settings(chosen_engine(), check_passes(passes or {}), strict)

    def wrap(fn: Callable[..., Any]) -> Function:
        if not callable(fn):
            raise ArgumentTypeError(f"lw.function takes a function; got {type(fn).__name__}")
        return Function(
            fn.python_function if isinstance(fn, Function) else fn, input_signature, settings
        )

    return wrap if fn is None else wrap(fn)
