"""Shapes that may be partly unknown, and the pieces that shape functions are made of.

A dimension of None is unknown; a shape of None has an unknown rank. A shape function takes its
op's input shapes and attributes. It returns one shape for all outputs, or a list with one each.
"""

import itertools
from typing import Any

from lanewise.plugin_api.errors import InvalidArgumentError, OutOfRangeError

Shape = tuple[int | None, ...] | None


def same_shape(first: Shape, /, *others: Any, **attrs: Any) -> Shape:
    """Shape function: every output is shaped like the first input."""
    return first


def unknown_shape(*shapes: Any, **attrs: Any) -> Shape:
    """Shape function: only the kernel knows."""
    return None


def broadcast_shape(*shapes: Shape, **attrs: Any) -> Shape:
    """Shape function: the inputs broadcast against each other, as in NumPy."""
    known = [shape for shape in shapes if shape is not None]
    result: list[int | None] = []
    for column in itertools.zip_longest(*map(reversed, known), fillvalue=1):
        # No set: hashing would fix a size that a trace leaves unknown.
        sizes = [size for size in column if size is not None and size != 1]
        if any(size != sizes[0] for size in sizes[1:]):
            raise InvalidArgumentError(
                f"shapes {' and '.join(map(str, shapes))} do not broadcast; "
                "trailing dimensions must be equal or 1"
            )
        result.append(sizes[0] if sizes else None if None in column else 1)
    return tuple(reversed(result)) if len(known) == len(shapes) else None


def with_rank(shape: Shape, rank: int) -> tuple[int | None, ...]:
    """Return `shape`, which must have this rank or an unknown one."""
    if shape is None:
        return (None,) * rank
    if len(shape) != rank:
        raise InvalidArgumentError(f"shape {shape} must have rank {rank}")
    return shape


def with_rank_at_least(shape: Shape, rank: int) -> Shape:
    """Return `shape` unless its rank is known to be lower."""
    if shape is not None and len(shape) < rank:
        raise InvalidArgumentError(f"shape {shape} must have rank {rank} or more")
    return shape


def with_rank_at_most(shape: Shape, rank: int) -> Shape:
    """Return `shape` unless its rank is known to be higher."""
    if shape is not None and len(shape) > rank:
        raise InvalidArgumentError(f"shape {shape} must have rank {rank} or less")
    return shape


def subshape(shape: Shape, start: int | None = None, stop: int | None = None) -> Shape:
    """Slice a shape as Python slices a tuple."""
    return None if shape is None else shape[start:stop]


def concatenate(first: Shape, second: Shape) -> Shape:
    """Join two shapes."""
    return None if first is None or second is None else first + second


def merge(first: Shape, second: Shape) -> Shape:
    """Return all that is known of a shape described twice."""
    if first is None or second is None:
        return second if first is None else first
    pairs = list(zip(first, second, strict=False))
    if len(first) != len(second) or any(None not in (a, b) and a != b for a, b in pairs):
        raise InvalidArgumentError(f"shapes {first} and {second} must be equal")
    return tuple(b if a is None else a for a, b in pairs)


def normalize_axis(axis: int, rank: int) -> int:
    """Count a possibly negative axis from the front."""
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank
