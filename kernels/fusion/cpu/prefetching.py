"""What a loop asks the caches for ahead of time, so that memory is busy while it computes."""

from collections.abc import Iterator, Sequence

from lanewise.kernels.fusion.program import Access, Program
from lanewise.kernels.fusion.schedule import Sweep

_CACHED_ELEMENTS = 1 << 16
_AHEAD_BYTES = 2048
_AHEAD_BYTES_ACROSS_ROWS = 256
_LONGEST_CACHED_ROW_BYTES = 1 << 17


def prefetches(
    program: Program, sweeps: Sequence[Sweep], sweep: Sweep, axis: int
) -> Iterator[tuple[Access, int, int]]:
    """Yield each access to fetch for in a sweep, the size of its elements, and the distance.

    `axis` is the one that a vector's lanes lie along.
    """
    if program.rows * program.length < _CACHED_ELEMENTS:
        return
    terms, rank = program.terms, len(program.kept)

    def streamed(pairs: Iterator[tuple[Access, int]]) -> Iterator[tuple[Access, int]]:
        for access, term in pairs:
            size = terms[term].dtype.itemsize
            steps = zip(program.kept, access.strides, strict=False)
            if access.strides[axis] == size and all(step or rows == 1 for rows, step in steps):
                yield access, size

    def loads(of: Sweep) -> Iterator[tuple[Access, int]]:
        indices = of.terms if program.reduced else of.row_terms
        return streamed((terms[i].detail, i) for i in indices if terms[i].kind == "load")

    def stores(of: Sweep) -> Iterator[tuple[Access, int]]:
        written = of.stores if program.reduced else of.row_stores
        return streamed((store.access, store.term) for store in written)

    passes = [each for each in sweeps if each.folds or each.stores]
    is_across = bool(program.reduced) and axis < rank
    if is_across or len(passes) < 2 or 4 * program.length > _LONGEST_CACHED_ROW_BYTES:
        distance = _AHEAD_BYTES_ACROSS_ROWS if is_across else _AHEAD_BYTES
        yield from ((*pair, distance) for pair in (*loads(sweep), *stores(sweep)))
        return
    # Later passes find the row in the cache, so they have time to fetch what is written.
    if sweep is passes[0]:
        for access, size in dict.fromkeys(pair for each in passes for pair in loads(each)):
            yield access, size, max(access.strides[rank - 1], _AHEAD_BYTES)
    if sweep is passes[-2]:
        for access, size in (pair for each in passes for pair in stores(each)):
            yield access, size, max(_AHEAD_BYTES - size * program.length, 0)
