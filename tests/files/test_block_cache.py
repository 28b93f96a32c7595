import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise.files import BlockCache

DATA = bytes(range(100))


class Source:
    def __init__(self, data=DATA, before=lambda offset: None):
        self.data, self.before, self.fetched = data, before, []

    def __call__(self, offset, size):
        self.fetched.append(offset)
        self.before(offset)
        return self.data[offset : offset + size]


def test_random_reads_match_and_keep_the_budget():
    random, cache = np.random.default_rng(0), BlockCache(16, 70)
    sources = [Source(random.bytes(size)) for size in (100, 96, 5)]
    for _ in range(2000):
        name = random.integers(3)
        data = sources[name].data
        offset, size = map(int, (random.integers(len(data)), random.integers(90)))
        assert cache.read(name, offset, size, sources[name]) == data[offset : offset + size]
        assert cache.nbytes <= 70
    cache.clear()
    assert cache.nbytes == 0


@pytest.mark.parametrize(("block_size", "max_bytes"), [(0, 64), (16, 0), (16, 19)])
def test_bypassing(block_size, max_bytes):
    cache, source = BlockCache(block_size, max_bytes), Source()
    assert [cache.read("a", 3, size, source) for size in (20, 0, 20)] == [
        DATA[3:23],
        b"",
        DATA[3:23],
    ]
    assert (source.fetched, cache.nbytes) == ([3, 3], 0)


def test_the_least_recently_used_goes_first_across_files_by_actual_bytes():
    cache, long, short = BlockCache(16, 36), Source(), Source(b"abcd")
    for name, offset in [("long", 1), ("long", 17), ("short", 0), ("long", 2), ("long", 33)]:
        cache.read(name, offset, 1, {"long": long, "short": short}[name])
    assert cache.nbytes == 36
    cache.read("short", 0, 1, short)
    cache.read("long", 0, 32, long)
    assert (long.fetched, short.fetched) == ([0, 16, 32, 16], [0])


@pytest.mark.parametrize("size", [20, 32])
def test_the_end_of_a_file(size):
    cache, source = BlockCache(16, 64), Source(DATA[:size])
    assert cache.read("a", 10, 50, source) == DATA[10:size]
    for offset in (size, size + 20):
        with pytest.raises(lw.errors.OutOfRangeError, match="past its end"):
            cache.read("a", offset, 1, source)
    assert cache.read("a", 10, 50, source) == DATA[10:size]


def test_a_short_block_before_a_cached_one_is_an_error_and_is_not_kept():
    cache = BlockCache(16, 64)
    cache.read("a", 16, 16, Source())
    with pytest.raises(lw.errors.DataLossError, match="11 of 16 bytes"):
        cache.read("a", 0, 16, Source(DATA[:11]))
    assert cache.read("a", 0, 32, Source()) == DATA[:32]


@pytest.mark.parametrize(("limit", "fetched"), [(5, [0, 16, 16, 0]), (0, [0, 16])])
def test_staleness_evicts_the_whole_file(limit, fetched):
    now, source = [0], Source()
    cache = BlockCache(16, 64, limit, clock=lambda: now[0])
    for now[0], offset in [(0, 0), (4, 16), (5, 0), (5.5, 16), (6, 0)]:
        cache.read("a", offset, 1, source)
    assert source.fetched == fetched


def test_the_pruner_needs_no_read():
    now = [0]
    cache = BlockCache(16, 64, 5, clock=lambda: now[0])
    for now[0], name in [(0, "old"), (3, "young")]:
        cache.read(name, 0, 1, Source())
    now[0], deadline = 6, time.monotonic() + 30
    while cache.nbytes > 16 and time.monotonic() < deadline:
        time.sleep(0.02)
    assert cache.nbytes == 16


def test_signatures():
    cache = BlockCache(16, 64)
    assert cache.validate("a", 1)
    cache.read("a", 0, 4, Source(), signature=1)
    assert (cache.validate("a", 1), cache.nbytes) == (True, 16)
    assert (cache.validate("a", 2), cache.nbytes) == (False, 0)
    cache.read("a", 0, 4, Source(), signature=2)
    assert cache.read("a", 0, 4, Source(b"newer"), signature=3) == b"newe"


def test_a_read_keeps_to_its_version_while_another_fills_the_cache():
    cache, newer = BlockCache(16, 64), Source(bytes(100))
    older = Source(before=lambda _: cache.read("a", 0, 48, newer, signature=2))
    assert cache.read("a", 0, 48, older, signature=1) == DATA[:48]
    assert cache.read("a", 0, 48, newer, signature=2) == bytes(48)
    assert newer.fetched == [0, 16, 32]


@pytest.mark.parametrize("failures", [0, 1])
def test_readers_of_a_block_share_a_fetch_and_one_retries_a_failure(failures):
    cache, started = BlockCache(16, 64), threading.Barrier(8)

    def slowly(_):
        time.sleep(0.1)
        if len(source.fetched) <= failures:
            raise OSError

    def read():
        started.wait()
        return cache.read("a", 2, 4, source)

    source = Source(before=slowly)
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(read) for _ in range(8)]
    assert [x.result() for x in reads if not x.exception()] == [DATA[2:6]] * (8 - failures)
    assert len(source.fetched) == 1 + failures


def test_different_blocks_are_fetched_at_once():
    cache, together = BlockCache(16, 64), threading.Barrier(4, timeout=30)
    source = Source(before=lambda _: together.wait())
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda offset: cache.read("a", offset, 16, source), range(0, 64, 16))
        assert b"".join(parts) == DATA[:64]


def test_a_block_that_is_evicted_while_it_is_fetched_stays_out():
    cache = BlockCache(16, 64)
    assert cache.read("a", 0, 4, Source(before=lambda _: cache.remove("a"))) == DATA[:4]
    assert cache.nbytes == 0


@pytest.mark.usefixtures("cache")
def test_the_shared_cache_follows_the_environment(monkeypatch):
    def settings():
        made = lw.files.configure_cache()
        assert lw.files.get_cache() is made
        return made.block_size, made.max_bytes, made.max_staleness

    assert settings() == (64 << 20, 0, 0)
    with monkeypatch.context() as patch:
        for name, value in {"BLOCK_SIZE_MB": "2", "MAX_SIZE_MB": "8", "MAX_STALENESS": "7"}.items():
            patch.setenv(f"GCS_READ_CACHE_{name}", value)
        assert settings() == (2 << 20, 8 << 20, 7)
        patch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", "lots")
        with pytest.raises(ValueError, match="GCS_READ_CACHE_MAX_SIZE_MB must be a whole number"):
            settings()
    with pytest.raises(ValueError, match="0 or more"):
        BlockCache(16, -1)
