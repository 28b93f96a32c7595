"""Markers: calls that stand for an operation until a region is written in its final form.

The vectorizer recognizes them by name, and writes better vector code for them than it could for
their bodies. In scalar code, a check becomes a branch, and LLVM inlines the others.
"""

from collections.abc import Callable, Sequence

from lanewise.kernels.compile.llvm.ir import HIDDEN_EFFECT, READS_ONLY, Builder, Value, struct_type

REQUIRE = "marker.require"
REQUIRE_WITHIN = "marker.within"
CHECKS = (REQUIRE, REQUIRE_WITHIN)
LOAD_ROW = "marker.load"
STORE_ROW = "marker.store"
CLAIM = "marker.claim"
PREFETCH = "marker.prefetch"
LANE_WORD = "marker.word"
READS = "marker.reads"
# Vector code calls such a function for one lane after another, and LLVM then inlines it.
EACH_LANE = "marker.each"
WIDENED = "marker.widened"
FLUSHING_FMA = "marker.fma.ftz"


def is_marker(name: str) -> bool:
    return name.startswith("marker.")


def effects(name: str) -> str:
    """Return what LLVM may assume of a call whose body it cannot see."""
    if name in (*CHECKS, PREFETCH):
        return HIDDEN_EFFECT
    if name in (WIDENED, FLUSHING_FMA):
        return "willreturn memory(none)"
    return READS_ONLY if name.startswith((LOAD_ROW, LANE_WORD, READS)) else ""


def within(offset: Value, limit: Value, align: Value) -> Value:
    return offset.compare("ult", limit) & (offset & align - 1).eq(0)


def widened(address: Value) -> Value:
    """Extend a 32-bit address with its sign. Near 2**31, where no array lies, either sign will do.

    Vector code can then add a small number to the address after extending it, and not before.
    """
    return address.builder.helper(
        WIDENED, lambda narrow: narrow.resize(64, signed=True), address, attributes="alwaysinline"
    )


def load_row(pointer: Value, type_: str, count: int) -> list[Value]:
    """Load neighbouring elements in one access."""
    builder, row = pointer.builder, struct_type([type_] * count)
    whole = builder.helper(
        f"{LOAD_ROW}.{count}.{type_}", lambda at: at.load(row), pointer, attributes="alwaysinline"
    )
    return [whole.member(index, type_) for index in range(count)]


def store_row(pointer: Value, values: Sequence[Value]) -> None:
    """Store neighbouring elements in one access."""

    def store(at: Value, *items: Value) -> Value:
        for index, item in enumerate(items):
            at.offset(index, item.bits // 8).store(item)
        return at.builder.void()

    name = f"{STORE_ROW}.{len(values)}.{values[0].type}"
    pointer.builder.helper(name, store, pointer, *values, attributes="alwaysinline")


def claim(pointer: Value, word: Value) -> Value:
    """Store a word that no other lane has, and say whether it stayed, or another lane's did."""

    def store(at: Value, item: Value) -> Value:
        at.store(item)
        return at.builder.const("i1", 1)

    return pointer.builder.helper(CLAIM, store, pointer, word, attributes="alwaysinline")


def prefetch(pointer: Value, size: int) -> None:
    """Say that later threads will likely want the memory after these `size` bytes."""
    builder = pointer.builder
    arguments = pointer, builder.const("i64", size)
    builder.helper(PREFETCH, lambda at, _: at.builder.void(), *arguments, attributes="alwaysinline")


def reading(name: str, body: Callable[..., Value], *arguments: Value) -> Value:
    """Call a helper that writes nothing. Vector code calls it once if the lanes agree."""
    builder = arguments[0].builder
    return builder.helper(f"{READS}.{name}", body, *arguments, attributes="alwaysinline")


def lane_word(builder: Builder, words: Value, lane: Value) -> Value:
    """Return one of the 32 words of a warp."""
    return builder.helper(
        LANE_WORD, lambda at, i: at.offset(i, 4).load("i32"), words, lane, attributes="alwaysinline"
    )
