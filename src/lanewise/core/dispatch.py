"""The one point that every op, view, transfer, in-place write and raw launch passes through."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from lanewise.core.device import Device
from lanewise.core.tensor import Tensor
from lanewise.core.thread_state import state
from lanewise.plugin_api.dtypes import DType

Attrs = Mapping[str, Any]
NO_ATTRS: Attrs = MappingProxyType({})


class Outline(NamedTuple):
    """A contiguous output that is not computed yet."""

    device: Device
    dtype: DType
    shape: tuple[int, ...]


class Operation(Protocol):
    """Something to apply: an `Op`, which has kernels, or a `Primitive`, which core runs itself."""

    @property
    def name(self) -> str: ...

    def execute(self, inputs: Sequence[Tensor], attrs: Attrs, /) -> Sequence[Tensor]:
        """Run eagerly and return the outputs."""


@dataclass(frozen=True, eq=False)
class Primitive:
    """An operation that is the same on every device.

    A hot path may skip `apply`, and do the work itself, while `state.interceptors` is empty.
    """

    name: str
    run: Callable[..., Sequence[Tensor]]
    infer: Callable[..., Sequence[Outline]] | None = None
    """`infer(*inputs, **attrs)` describes the outputs to a trace. A view needs none."""
    is_view: bool = False
    is_stateful: bool = False

    def execute(self, inputs: Sequence[Tensor], attrs: Attrs, /) -> Sequence[Tensor]:
        """Call `run(*inputs, **attrs)`."""
        return self.run(*inputs, **attrs)


Interceptor = Callable[[Operation, Sequence[Tensor], Attrs], Sequence[Tensor]]


def apply(op: Operation, inputs: Sequence[Tensor], attrs: Attrs = NO_ATTRS) -> Sequence[Tensor]:
    """Run `op` on flat inputs, through this thread's interceptors, and return its outputs."""
    stack = state.interceptors
    if not stack:
        return op.execute(inputs, attrs)
    state.interceptors = stack[:-1]
    try:
        return stack[-1](op, inputs, attrs)
    finally:
        state.interceptors = stack


@contextlib.contextmanager
def intercept(interceptor: Interceptor) -> Iterator[None]:
    """Send this thread's operations to `interceptor(op, inputs, attrs)`, innermost first.

    While it runs only the outer interceptors are active, so it passes a call on with `apply`.
    """
    state.push("interceptors", (*state.interceptors, interceptor))
    try:
        yield
    finally:
        state.pop()
