"""Vectorizes loads and stores. Each lane moves a row of one or more neighbouring elements.

If the lanes' addresses are known to lie close together, one masked access covers a window around
them all. Otherwise the code tests whether the rows happen to be consecutive. If they are not, it
uses the CPU's gather or scatter, or moves them lane by lane. Where masks are slow, a group whose
lanes are all active makes a plain access.
"""

import itertools

from lanewise.devices.sim.compiler.vectorizer.lanes import (
    GroupBuilder,
    Lanes,
    any_lane,
    each_lane,
    lowest_bit,
    mask_bits,
    masked,
    plus,
    varying,
)
from lanewise.devices.sim.compiler.vectorizer.reasons import NotVectorizableError, no_vector_form
from lanewise.devices.sim.native import jit
from lanewise.devices.sim.runtime.state import WARP
from lanewise.kernels.compile.llvm.ir import Phi, Value, bit_width, overload_suffix, vector_type

# The longest window, in vectors.
_WIDEST_WINDOW = 8
_CACHE_LINE = 64
_PREFETCHED_THREADS = 128


def _element_size(type_: str) -> int:
    if bit_width(type_) not in (8, 16, 32, 64):
        raise NotVectorizableError(no_vector_form(f"an access of {bit_width(type_)} bits"))
    return bit_width(type_) // 8


def pointer(address: Value, displacement: int = 0) -> Value:
    return plus(address, displacement).cast("inttoptr", "ptr")


def _places(w: GroupBuilder, address: Lanes, size: int, count: int) -> list[int] | None:
    """Return the index of each lane's first element in a small window, if that is known."""
    if not address.offsets:
        return None
    distances = [offset - min(address.offsets) for offset in address.offsets]
    if any(distance % size for distance in distances):
        return None
    places = [distance // size for distance in distances]
    return places if max(places) + count <= _WIDEST_WINDOW * w.width else None


def _window_mask(w: GroupBuilder, mask: Value, places: list[int], count: int) -> Value:
    """Return the mask of a window's elements that active lanes touch."""
    if count == 1 and places == list(range(w.width)):
        return mask
    users = [0] * (1 << (max(places) + count - 1).bit_length())
    for lane, index in itertools.product(range(w.width), range(count)):
        users[places[lane] + index] |= 1 << lane
    return (mask_bits(mask).splat(len(users)) & w.integers(f"i{w.width}", users)).ne(0)


def _consecutive(w: GroupBuilder, address: Lanes, mask: Value, stride: int) -> tuple[Value, Value]:
    """Return whether the active lanes lie `stride` bytes apart, and the first lane's address."""
    assert address.vector is not None
    frozen = address.vector.freeze()
    first = frozen.extract(0)
    expected = w.vector(Lanes(first, tuple(range(0, stride * w.width, stride))))
    return ~any_lane(masked(mask, frozen.ne(expected))), plus(address.base, first)


def surely_within(
    w: GroupBuilder, offset: Lanes, limit: Lanes, align: int, mask: Value
) -> Value | None:
    """Return a cheap test that proves all lanes aligned and in bounds, if there is one."""
    if offset.is_uniform or not limit.is_uniform:
        return None
    if not offset.vector:
        return evenly_within(w, offset, limit.base, align)
    regular, first = _consecutive(w, offset, mask, align)
    return regular & is_within(first, limit.base, align, align * (w.width - 1))


def evenly_within(w: GroupBuilder, offset: Lanes, limit: Value, align: int, span: int = 0) -> Value:
    """Like `is_within`, for all lanes, active or not, of offsets whose distances are known."""
    offsets = offset.offsets or (0,)
    least = min(offsets)
    if any((item - least) % align for item in offsets) or max(offsets) - least >= 1 << 62:
        return w.const("i1", 0)
    return is_within(plus(offset.base, least), limit, align, span + max(offsets) - least)


def is_within(first: Value, limit: Value, align: int, span: int) -> Value:
    """Say whether an offset is aligned, and stays below the limit if `span` is added to it."""
    room, shift = limit.intrinsic("usub.sat", span), align.bit_length() - 1
    # Rotating puts the bits of a misalignment at the top, so one comparison tests both.
    return first.intrinsic("fshr", first, shift).compare("ult", plus(room, align - 1) >> shift)


def _route(w: GroupBuilder, address: Lanes, mask: Value, size: int) -> tuple[Value, Value]:
    """Return whether rows of `size` bytes are consecutive, and where the vector access goes."""
    staged = w.scratch("staged", size * w.width)
    if not address.vector:
        return w.const("i1", 0), staged
    direct, start = _consecutive(w, address, mask, size)
    return direct, direct.select(pointer(start), staged)


def _copy_rows(w: GroupBuilder, address: Lanes, mask: Value, size: int, gathers: bool) -> None:
    """Copy the active lanes' rows to or from the staging buffer."""

    def copy(staged: Value, base: Value, offsets: Value, lanes: Value) -> Value:
        with each_lane(lanes) as lane:
            far, near = (
                pointer(base + offsets.offset(lane, 8).load("i64")),
                staged.offset(lane, size),
            )
            source, target = (far, near) if gathers else (near, far)
            target.store(source.load(vector_type(size, "i8")))
        return staged.builder.void()

    staged, offsets = w.scratch("staged", size * w.width), w.scratch("offsets", 8 * w.width)
    offsets.store(w.vector(address._replace(base=w.const("i64", 0))))
    name, lanes = f"{'gather' if gathers else 'scatter'}.{size}", mask_bits(mask).resize(64)
    w.helper(name, copy, staged, address.base, offsets, lanes, attributes="noinline")


def _pointers(w: GroupBuilder, address: Lanes) -> Value:
    return pointer(address.base).offset(w.vector(address._replace(base=w.const("i64", 0))))


def _gather(w: GroupBuilder, address: Lanes, type_: str, mask: Value) -> Value:
    zeros = w.const(vector_type(w.width, type_), 0)

    def one_by_one(base: Value, offsets: Value, lanes: Value) -> Value:
        result = base.builder.poison(zeros.type)
        for lane in range(w.width):
            own = pointer(base + offsets.offset(8 * lane).load("i64"))
            # So that there is no branch, an inactive lane reads something harmless.
            place = (lanes & 1 << lane).ne(0).select(own, offsets)
            result = result.insert(lane, place.load(type_))
        return result

    def apart() -> Value:
        if not jit.has_fast_masks():
            offsets = w.scratch("offsets", 8 * w.width)
            offsets.store(w.vector(address._replace(base=w.const("i64", 0))))
            arguments = address.base, offsets, mask_bits(mask).resize(64)
            found = w.helper(f"gather.{type_}", one_by_one, *arguments, attributes="noinline")
            return mask.select(found, zeros)
        name = f"llvm.masked.gather.{overload_suffix(zeros.type)}.v{w.width}p0"
        return w.call(name, zeros.type, _pointers(w, address), mask, zeros)

    if not address.vector:
        return apart()
    direct, start = _consecutive(w, address, mask, bit_width(type_) // 8)
    return w.either(direct, lambda: _load_window(w, pointer(start), mask, zeros), apart)


def _scatter(w: GroupBuilder, address: Lanes, vector: Value, mask: Value) -> None:
    def apart() -> Value:
        name = f"llvm.masked.scatter.{overload_suffix(vector.type)}.v{w.width}p0"
        return w.call(name, "void", vector, _pointers(w, address), mask)

    def together() -> Value:
        pointer(start).masked_store(vector, mask)
        return w.void()

    if address.vector:
        direct, start = _consecutive(w, address, mask, vector.bits // 8)
        w.either(direct, together, apart)
    else:
        apart()


def load(w: GroupBuilder, address: Lanes, type_: str, count: int, mask: Value) -> list[Lanes]:
    if address.is_uniform:
        step = bit_width(type_) // 8
        return [Lanes(pointer(address.base, i * step).load(type_)) for i in range(count)]
    size = _element_size(type_)
    if places := _places(w, address, size, count):
        start = pointer(address.base, min(address.offsets))
    elif count == 1 and size >= 4:
        return [varying(_gather(w, address, type_, mask))]
    else:
        places = list(range(0, count * w.width, count))
        direct, start = _route(w, address, mask, size * count)
        with w.unless(direct):
            _copy_rows(w, address, mask, size * count, gathers=True)
    used = _window_mask(w, mask, places, count)
    zeros = w.const(vector_type(used.count, type_), 0)
    has_gaps = len({place + i for place in places for i in range(count)}) < used.count
    window = start.masked_load(used, zeros) if has_gaps else _load_window(w, start, used, zeros)
    return [varying(window.shuffle(place + i for place in places)) for i in range(count)]


def _load_window(w: GroupBuilder, start: Value, used: Value, zeros: Value) -> Value:
    def partial() -> Value:
        return start.masked_load(used, zeros)

    if jit.has_fast_masks():
        return partial()
    return w.either(mask_bits(used).eq(-1), lambda: start.load(zeros.type), partial, likely=True)


def _concatenated(w: GroupBuilder, values: list[Lanes]) -> Value:
    if len(values) == 1:
        return w.vector(values[0])
    half = len(values) // 2
    low, high = _concatenated(w, values[:half]), _concatenated(w, values[half:])
    return low.shuffle(range(2 * low.count), high)


def store(w: GroupBuilder, address: Lanes, values: list[Lanes], mask: Value) -> None:
    size, count = _element_size(values[0].type), len(values)
    if address.is_uniform:
        for index, value in enumerate(values):
            pointer(address.base, index * size).store(first_active(w, value, mask))
        return
    places = _places(w, address, size, count)
    if places and all(b - a >= count for a, b in itertools.pairwise(sorted(places))):
        _store_window(w, pointer(address.base, min(address.offsets)), places, values, mask)
        return
    if count == 1 and size >= 4 and jit.has_fast_masks():
        _scatter(w, address, w.vector(values[0]), mask)
        return
    direct, start = _route(w, address, mask, size * count)
    _store_window(w, start, list(range(0, count * w.width, count)), values, mask)
    with w.unless(direct):
        _copy_rows(w, address, mask, size * count, gathers=False)


def _store_window(
    w: GroupBuilder, start: Value, places: list[int], values: list[Lanes], mask: Value
) -> None:
    count = len(values)
    used = _window_mask(w, mask, places, count)
    picks = [0] * used.count
    for lane, index in itertools.product(range(w.width), range(count)):
        picks[places[lane] + index] = index * w.width + lane
    window = _concatenated(w, values).shuffle(picks)
    if jit.has_fast_masks() or used.count != count * w.width:
        start.masked_store(window, used)
        return
    whole, partial, after = w.fresh("whole"), w.fresh("partial"), w.fresh("stored")
    w.branch(mask_bits(mask).eq(-1), whole, partial, likely=True)
    w.label(whole)
    start.store(window)
    w.jump(after)
    w.label(partial)
    start.masked_store(window, used)
    w.jump(after)
    w.label(after)


def prefetch(w: GroupBuilder, address: Lanes, size: int) -> None:
    """Fetch what a later group will want, if neighbouring threads have neighbouring rows.

    A group's code is too long for the CPU to run ahead to the next one's accesses by itself.
    """
    if address.vector:
        first = plus(address.base, address.vector.freeze().extract(0))
    elif _places(w, address, size, 1):
        first = plus(address.base, min(address.offsets))
    else:
        return
    read, keep, data = (w.const("i32", flag) for flag in (0, 3, 1))
    for line in range(0, size * w.width, _CACHE_LINE):
        ahead = pointer(first, _PREFETCHED_THREADS * size + line)
        w.call("llvm.prefetch.p0", "void", ahead, read, keep, data)


def claim(w: GroupBuilder, address: Lanes, word: Lanes, mask: Value) -> Lanes:
    """Store words, and say whose stayed. Reading them back is slow, so avoid it if none overlap."""
    store(w, address, [word], mask)
    if address.is_uniform:
        return varying(w.vector(word).eq(first_active(w, word, mask).splat(w.width)))
    if len(set(address.offsets)) == w.width:
        return w.integer("i1", 1)
    are_apart = _route(w, address, mask, word.bits // 8)[0]
    skipped_from = w.current_label
    with w.unless(are_apart):
        stayed = w.vector(load(w, address, word.type, 1, mask)[0]).eq(w.vector(word))
        last = w.current_label
    return varying(Phi(w, stayed, last).add(mask, skipped_from))


def first_active(w: GroupBuilder, value: Lanes, mask: Value) -> Value:
    return value.base if value.is_uniform else w.vector(value).extract(lowest_bit(mask_bits(mask)))


def lane_word(w: GroupBuilder, words: Value, lane: Lanes) -> Lanes:
    """Look each lane up among the 32 words of a warp, one vector of words at a time.

    LLVM turns each run of `extract` and `insert` into a single permutation.
    """
    lanes = w.vector(lane).freeze()
    picks = [(lanes & w.width - 1).extract(index) for index in range(w.width)]
    result = w.poison(lanes.type)
    for first in range(0, WARP, w.width):
        part, permuted = pointer(words, 4 * first).load(lanes.type), w.poison(lanes.type)
        for index, pick in enumerate(picks):
            permuted = permuted.insert(index, part.extract(pick))
        result = lanes.compare("uge", first).select(permuted, result) if first else permuted
    return varying(result)
