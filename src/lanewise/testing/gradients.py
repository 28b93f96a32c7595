"""Checks derivatives against finite differences."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from lanewise.graph.structure import flatten, unflatten
from lanewise.plugin_api.errors import ArgumentTypeError, InvalidArgumentError

Function = Callable[..., list[lw.Tensor]]
Arrays = list[NDArray[Any]]

_MODES = ("reverse", "forward")
_PRECISE = (lw.float64, lw.complex128)


def check_gradients(
    fn: Callable[..., Any],
    *inputs: Any,
    order: int = 2,
    modes: Collection[str] = _MODES,
    step: float = 1e-6,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    seed: int = 0,
) -> None:
    """Raise `AssertionError` unless the derivatives of `fn(*inputs)` match central differences.

    Each float among the inputs, which may be nested, is moved by `step` in a seeded random
    direction. It must be float64 or complex128, and away from any kink. To check an `order` above
    1, the derivatives in each of the `modes` are themselves checked in each.
    """
    if isinstance(modes, str) or not modes or not set(modes) <= set(_MODES):
        raise InvalidArgumentError(f"modes is a list of 'reverse' and 'forward'; got {modes!r}")
    if order < 1:
        raise InvalidArgumentError(f"order must be 1 or more; got {order}")
    leaves, structure = flatten(inputs)
    leaves = [lw.asarray(x) if isinstance(x, np.ndarray) else x for x in leaves]
    places = [place for place, leaf in enumerate(leaves) if _is_float(leaf)]
    if not places:
        raise ArgumentTypeError("no input is a tensor of floats, so there is nothing to check")

    def flat(*variables: lw.Tensor) -> list[lw.Tensor]:
        # Copies, since the function may write to its arguments.
        changed = {place: x.copy() for place, x in zip(places, variables, strict=True)}
        result = fn(*unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)]))
        return [leaf for leaf in flatten(result)[0] if _is_float(leaf)]

    variables = [leaves[place] for place in places]
    outputs = flat(*variables)
    if not outputs:
        raise ArgumentTypeError(
            "the function returns no tensor of floats, so there is nothing to check"
        )
    for x in (*variables, *outputs):
        if x.dtype not in _PRECISE:
            raise ArgumentTypeError(
                f"finite differences need float64 or complex128; got {x.dtype}. Convert with astype"
            )
    _Checker(modes, step, rtol, atol, seed).check(flat, variables, order, ())


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, lw.Tensor) and leaf.dtype.kind not in "biu"


class _Checker:
    def __init__(
        self, modes: Collection[str], step: float, rtol: float, atol: float, seed: int
    ) -> None:
        self._modes = modes
        self._step = step
        self._tolerances = rtol, atol
        self._rng = np.random.default_rng(seed)

    def check(
        self, fn: Function, inputs: Sequence[lw.Tensor], order: int, path: tuple[str, ...]
    ) -> None:
        seeds, directions = self._random(fn(*inputs)), self._random(inputs)
        grads = _vjp(fn, len(inputs), *inputs, *seeds) if "reverse" in self._modes else None
        for position, direction in enumerate(directions):
            measured = self._difference(fn, inputs, position, direction)
            if grads is not None:
                found = _products([grads[position]], [direction.numpy()])
                terms = _products(seeds, measured)
                self._compare(
                    found.sum(), terms.sum(), np.linalg.norm(terms), position, ("reverse", *path)
                )
            if "forward" in self._modes:
                only = [direction if i == position else None for i in range(len(inputs))]
                for tangent, expected in zip(lw.jvp(fn, inputs, only)[1], measured, strict=True):
                    size = np.abs(expected).max(initial=0)
                    self._compare(tangent.numpy(), expected, size, position, ("forward", *path))
        for mode in self._modes if order > 1 else ():
            derive, extra = (_vjp, seeds) if mode == "reverse" else (_jvp, directions)
            derived = functools.partial(derive, fn, len(inputs))
            self.check(derived, [*inputs, *extra], order - 1, (mode, *path))

    def _random(self, likes: Sequence[lw.Tensor]) -> list[lw.Tensor]:
        def draw(like: lw.Tensor) -> lw.Tensor:
            real, imaginary = self._rng.standard_normal((2, *like.shape))
            values = real + 1j * imaginary if like.dtype.kind == "c" else real
            return lw.asarray(np.array(values), device=like.device)

        return list(map(draw, likes))

    def _difference(
        self, fn: Function, inputs: Sequence[lw.Tensor], position: int, direction: lw.Tensor
    ) -> Arrays:
        def at(distance: float) -> Arrays:
            x = inputs[position]
            moved = lw.asarray(np.array(x.numpy() + distance * direction.numpy()), device=x.device)
            return [y.numpy() for y in fn(*inputs[:position], moved, *inputs[position + 1 :])]

        pairs = zip(at(self._step), at(-self._step), strict=True)
        return [(ahead - behind) / (2 * self._step) for ahead, behind in pairs]

    def _compare(
        self, found: Any, expected: Any, size: Any, position: int, path: tuple[str, ...]
    ) -> None:
        rtol, atol = self._tolerances
        errors = np.abs(np.asarray(found - expected)).reshape(-1)
        # Written so that a NaN fails.
        if not np.all(errors <= atol + rtol * size):
            worst = np.argmax(errors)
            raise AssertionError(
                f"the derivative of order {len(path)} ({' over '.join(path)}) by float input "
                f"{position} is {np.ravel(found)[worst]} in a random direction, but finite "
                f"differences give {np.ravel(expected)[worst]}"
            )


def _products(tensors: Sequence[lw.Tensor], arrays: Arrays) -> NDArray[Any]:
    """Return the terms of a real inner product."""
    pairs = zip(tensors, arrays, strict=True)
    return np.concatenate([np.ravel(np.real(np.conj(x.numpy()) * y)) for x, y in pairs])


def _vjp(fn: Function, count: int, *tensors: lw.Tensor) -> list[lw.Tensor]:
    inputs = [x[...] for x in tensors[:count]]
    with lw.GradientTape() as tape:
        tape.watch(inputs)
        outputs = fn(*inputs)
    return list(tape.gradient(outputs, inputs, tensors[count:], "zero"))


def _jvp(fn: Function, count: int, *tensors: lw.Tensor) -> list[lw.Tensor]:
    return list(lw.jvp(fn, tensors[:count], tensors[count:])[1])
