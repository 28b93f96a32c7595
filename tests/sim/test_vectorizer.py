"""Which code is vectorized, and the reasons that the rest is not.

tests/sim/execution and tests/sim/instructions check the results of vector code.
"""

import logging
from contextlib import nullcontext

import numpy as np
import pytest

import lanewise as lw
from bench import simulated_kernels as kernels
from lanewise.devices.sim import build, module
from lanewise.devices.sim.compiler.vectorizer import arithmetic
from lanewise.devices.sim.native import jit

HEADER = ".version 8.8\n.target sm_90\n.address_size 64\n"
START = """.entry run(.param .u64 out) {
    .reg .b64 p, w; .reg .b32 t, r, s; .reg .b128 q; .reg .pred c;
    .shared .align 16 .b8 tile[512];
    ld.param.u64 p, [out]; mov.u32 t, %tid.x; mad.wide.u32 p, t, 16, p;
"""
FIRST_LINE = (HEADER + START).count("\n") + 1
LANES = 32


@pytest.fixture
def scalar_sites(monkeypatch):
    """Vectorize every launch, and collect why parts of the kernels that get loaded stay scalar."""
    load, found = module.SimModule.load, []

    def recording_load(self, symbol, mode, sizes):
        loaded = load(self, symbol, mode, sizes)
        assert mode.lanes
        found.append([site for site in loaded.kernel.sites if site.kind == "scalar"])
        return loaded

    monkeypatch.setattr(module.SimModule, "load", recording_load)
    monkeypatch.setattr(module, "VECTORIZED_THREADS", 0)
    with lw.device("sim"), lw.sim.checks():
        yield found


@pytest.fixture
def uncached(monkeypatch):
    cached = jit.cached
    monkeypatch.setattr(
        jit, "cached", lambda key, create: create() if key[0] == "kernel" else cached(key, create)
    )


def launch(*lines):
    """Run PTX with `p` pointing to four words of the thread's own, and return the words."""
    out = np.zeros((LANES, 4), np.uint32)
    lw.RawKernel.from_ptx(HEADER + START + "\n".join(lines) + "\n}\n", "run")[1, LANES](out)
    return out


@pytest.mark.parametrize(
    ("make", "size"),
    [
        (kernels.saxpy_case, 512),
        (kernels.matmul_case, 32),
        (kernels.tree_sum_case, 512),
        (kernels.shuffle_sum_case, 512),
        (kernels.histogram_case, 512),
        (kernels.stencil_case, 32),
    ],
)
def test_the_benchmarks_kernels_are_fully_vectorized(scalar_sites, make, size):
    case = make(size)
    out = np.zeros_like(case.expected)
    lw.kernel(case.body)[case.grid, case.block](out, *case.arguments)
    case.check(out)
    assert scalar_sites == [[]]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (
            "st.volatile.global.u32 [p], t;",
            "st.volatile.global.u32 is an atomic or volatile access",
        ),
        (
            "and.b32 s, t, 15; @c cp.async.ca.shared.global [tile], [p], 16, s;",
            "cp.async.ca.shared.global is simulated by a loop",
        ),
        (
            "mov.b128 q, {p, p}; atom.global.exch.b128 q, [p], q;",
            "atom.global.exch.b128 needs a call of atom.global.exch.b128.global, which has no",
        ),
    ],
    ids=["volatile", "loop", "no vector form"],
)
def test_a_scalar_region_names_its_line_and_reason(scalar_sites, code, reason):
    out = launch(
        "setp.lt.u32 c, t, 99; mul.lo.u32 r, t, 3; bar.sync 0;", code, "st.global.u32 [p+4], r;"
    )
    ((site,),) = scalar_sites
    assert (site.file, site.line) == ("<ptx>", FIRST_LINE + 1)
    assert site.action.startswith(reason)
    assert out[:, 1].any()


def test_the_reason_has_the_line_of_the_users_source_and_is_cached(
    scalar_sites, tmp_path, monkeypatch
):
    path = tmp_path / "flags.cu"
    path.write_text(
        'extern "C" __global__ void flags(volatile int* out) {\n'
        "    int value = threadIdx.x * 3;\n"
        "    out[threadIdx.x] = value;\n"
        "}\n"
    )
    out = np.zeros(LANES, np.int32)
    for _ in range(2):
        lw.RawModule(path=str(path)).get_function("flags")[1, LANES](out)
        monkeypatch.delattr(build, "RegionWriter", raising=False)
    (compiled,), (cached,) = scalar_sites
    assert compiled == cached
    assert (cached.file, cached.line) == (str(path), 3)
    assert out.tolist() == list(range(0, 3 * LANES, 3))


def test_a_kernel_that_is_too_large_says_so(scalar_sites, uncached, monkeypatch):
    monkeypatch.setattr(build, "LARGEST_VECTORIZED", 1)
    assert launch("st.global.u32 [p+8], t;")[:, 2].tolist() == list(range(LANES))
    ((site,),) = scalar_sites
    assert "the kernel is so large" in site.action


def test_a_bug_in_the_vectorizer_is_not_taken_for_a_reason(scalar_sites, uncached, monkeypatch):
    def broken(*arguments):
        raise KeyError("a bug")

    monkeypatch.setattr(arithmetic, "cast", broken)
    with pytest.raises(KeyError, match="a bug"):
        launch("st.global.u32 [p+12], t;")


@pytest.mark.parametrize("width", [8, 16])
def test_a_table_that_llvm_makes_of_a_switch(scalar_sites, monkeypatch, width):
    monkeypatch.setattr(jit, "lanes_for", lambda row: width)
    values = [7, 1000, 3, 42, 99999, 5]
    labels = [f"case{index}" for index in range(len(values))]
    out = launch(
        f"rem.u32 s, t, {len(values)};",
        f"cases: .branchtargets {', '.join(labels)};",
        "brx.idx s, cases;",
        *(f"case{index}: mov.u32 r, {value}; bra done;" for index, value in enumerate(values)),
        "done: st.global.u32 [p], r;",
    )
    assert out[:, 0].tolist() == [values[t % len(values)] for t in range(LANES)]
    assert scalar_sites == [[]]


TOO_FEW = "runs as scalar code: it has too few threads to repay compiling vector code"


def test_few_threads_get_vector_code_once_they_have_looped_for_long(caplog):
    loop = "mov.u32 r, 0; again: add.u32 r, r, 1; setp.lt.u32 c, r, 20000; @c bra again;"
    kernel = lw.RawKernel.from_ptx(f"{HEADER}{START}{loop} st.global.u32 [p], r;\n}}", "run")
    with lw.device("sim"), lw.sim.checks(), caplog.at_level(logging.DEBUG, "lanewise.sim"):
        for _ in range(3):
            kernel[1, LANES](out := np.zeros((LANES, 4), np.uint32))
            assert (out[:, 0] == 20000).all()
    assert ["as vector code" in message for message in caplog.messages] == [False, False, True]


@pytest.mark.parametrize(
    ("store", "grid", "block", "context", "message"),
    [
        ("st", 2048, 32, nullcontext, "runs as vector code, {lanes} threads at once"),
        ("st", 2047, 32, nullcontext, TOO_FEW),
        ("st", 8192, 12, nullcontext, "runs as scalar code: its block's x size, 12, is not a"),
        ("st", 2048, 32, lambda: lw.sim.checks(seed=1), "runs as scalar code: a seed sets"),
        ("st", 2048, 32, lw.sim.profile, "runs as scalar code: it is being profiled"),
        ("st.volatile", 2048, 32, nullcontext, "has scalar code at <ptx>:{line}: st.volatile"),
    ],
    ids=["vector", "small", "odd block", "seed", "profile", "scalar region"],
)
def test_each_launch_logs_how_it_runs(caplog, store, grid, block, context, message):
    kernel = lw.RawKernel.from_ptx(f"{HEADER}{START}{store}.global.u32 [p], t;\n}}", "run")
    with lw.device("sim"), lw.sim.checks(), context():
        out = lw.asarray(np.zeros((LANES, 4), np.uint32))
        with caplog.at_level(logging.DEBUG, "lanewise.sim"):
            for _ in range(3):
                kernel[grid, block](out)
        assert out.numpy()[:block, 0].tolist() == list(range(block))
    expected = "run " + message.format(lanes=jit.lanes_for(block), line=FIRST_LINE)
    assert [logged[: len(expected)] for logged in caplog.messages] == [expected] * 3
