"""The rules that users give their ops, with `@op.gradient` and `@op.tangent`."""

from collections.abc import Sequence
from typing import Any

from lanewise.autodiff.derivative import Applied, Derivative, Maybe, dense
from lanewise.core.dims import Dim, substitute
from lanewise.core.tensor import Tensor
from lanewise.graph.structure import describe
from lanewise.plugin_api.errors import FailedPreconditionError


class Registered(Derivative):
    """The functions get contiguous tensors, and zeros for what nothing depends on."""

    def __init__(self, otherwise: Derivative) -> None:
        self._otherwise = otherwise

    def vjp(self, call: Applied, grads: Maybe, needed: Sequence[bool]) -> Maybe:
        if call.op.gradient_function is None:
            return self._otherwise.vjp(call, grads, needed)
        seeds = _as_returned(call, dense(grads, call.outputs))
        result, arguments = _invoke(call, call.op.gradient_function, seeds)
        items = result if isinstance(result, tuple) or len(arguments) > 1 else (result,)
        if not isinstance(items, tuple | list) or len(items) != len(arguments):
            raise FailedPreconditionError(
                f"{call.op.name} has {len(arguments)} inputs, so its gradient function must return "
                f"a tuple of as many; got {describe(result)}"
            )
        flat: list[Any] = []
        for item, argument in zip(items, arguments, strict=True):
            is_list = isinstance(argument, list)
            flat += [item] if not is_list else [None] * len(argument) if item is None else item
        return _checked(call, "gradient", flat, call.inputs)

    def jvp(self, call: Applied, tangents: Maybe) -> Maybe | None:
        op = call.op
        if op.tangent_function is None:
            return None
        given = op.definition.arguments(dense(tangents, call.inputs), _bound(call))
        result, _ = _invoke(call, op.tangent_function, tuple(given))
        flat = result if isinstance(result, tuple | list) else [result]
        return _checked(call, "tangent", flat, call.outputs)


def _bound(call: Applied) -> Any:
    return call.op.resolve(
        [x.layout for x in call.inputs], substitute(dict(call.attrs), Dim.pin)
    ).attrs


def _as_returned(call: Applied, tensors: Sequence[Tensor]) -> Any:
    outputs = call.op.definition.outputs
    return tensors[0] if len(outputs) == 1 and not outputs[0].is_list else tuple(tensors)


def _invoke(call: Applied, function: Any, derivatives: Any) -> tuple[Any, list[Any]]:
    """Return a rule's result, and the inputs as it got them."""
    definition, bound = call.op.definition, _bound(call)
    arguments = definition.arguments(call.inputs, bound)
    out, attrs = _as_returned(call, call.outputs), definition.explicit_attrs(bound)
    with call.outputs[0].device:
        return function(derivatives, out, *arguments, **attrs), arguments


def _checked(call: Applied, kind: str, results: Sequence[Any], likes: Sequence[Tensor]) -> Maybe:
    fits = len(results) == len(likes) and all(
        x is None or (isinstance(x, Tensor) and (x.dtype, x.shape) == (like.dtype, like.shape))
        for x, like in zip(results, likes, strict=True)
    )
    if not fits:
        raise FailedPreconditionError(
            f"the {kind} function of {call.op.name} must return {describe(list(likes))}, or None "
            f"for some; got {describe(list(results))}"
        )
    return [
        None if x is None else x.to(like.device) for x, like in zip(results, likes, strict=True)
    ]
