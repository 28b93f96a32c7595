import io
import uuid

import numpy as np
import pytest
from numba import cuda

import lanewise as lw
from lanewise.kernels.compile.cache import DiskCache
from lanewise.testing import assert_close, timing

SOURCE = """
template <int THREADS, int PADDING = 1>
__global__ void add_sums(float* y, const float* x, int n) {
    __shared__ float parts[THREADS * PADDING];
    float part = 0;
    for (int i = threadIdx.x; i < n; i += THREADS) part += x[blockIdx.x * n + i];
    parts[threadIdx.x * PADDING] = part;
    BARRIER;
    if (threadIdx.x) return;
    for (int i = 0; i < THREADS; i++) y[blockIdx.x] += parts[i * PADDING];
}
"""
RIGHT = SOURCE.replace("BARRIER", "__syncthreads()")
THREADS = {"threads": [32, 64, 128]}


def summing(configs=THREADS, source=RIGHT, **options):
    """Return a function that adds x's row sums to y, and the configurations that it has run."""
    kernel, runs = lw.RawTemplate(source, "add_sums"), []

    @lw.autotune(configs, **{"quiet": True} | options)
    def add_sums(y, x, *, threads, padding=1):
        runs.append(threads)
        kernel(threads, padding)[x.shape[0], threads](y, x, x.shape[1])

    return add_sums, runs


def operands(rows=3, columns=100):
    return lw.ones(rows, dtype="float32"), lw.ones((rows, columns), dtype="float32")


@pytest.fixture
def timed(sim, monkeypatch):
    """The simulator passes for a card, on which a run takes the time that the test says."""
    monkeypatch.setattr("lanewise.tuning.trials._winners", DiskCache(f"tuning-{uuid.uuid4()}"))
    for simulator in (sim, lw.device("sim:1")):
        monkeypatch.setattr(simulator, "simulated", False)

    def set_times(runs, seconds):
        monkeypatch.setattr(timing, "time_once", lambda call, _: (call(), seconds[runs[-1]])[1])

    return set_times


def test_the_call_has_its_effect_once(gpu):
    (add_sums, runs), (y, x) = summing(), operands()
    add_sums(y, x)
    assert (y.numpy().tolist(), set(runs)) == ([101] * 3, {32, 64, 128})
    runs.clear()
    add_sums(y, x=x)
    assert (y.numpy().tolist(), runs) == ([201] * 3, [add_sums.tunings[0].chosen["threads"]])
    add_sums(y, x, threads=256)
    assert runs[1:] == [256]


def test_the_simulator_lists_resources_and_names_no_winner(sim, capsys):
    configs = {"threads": [64, 2048], "padding": [1, 128, 4096]}
    (add_sums, _), (y, x) = summing(configs, quiet=False), operands()
    with lw.sim.profile() as profile:
        add_sums(y, x, threads=64, padding=128)
        tuning = add_sums.tune(y, x)
    (launch,), (use,) = profile.launches, tuning.trials[1].kernels
    assert (use.registers, use.shared_bytes, use.spill_bytes) == (launch.registers, 32768, 0)
    assert use.occupancy == launch.occupancy == 6 * 64 / 2048
    assert [bool(trial.skipped) for trial in tuning.trials] == [False] * 2 + [True] * 4
    assert (tuning.winner, {trial.seconds for trial in tuning.trials}) == (None, {None})
    printed = capsys.readouterr().err
    assert all(word in printed for word in ("registers", "19%", "no winner", "1 to 1024"))
    assert y.numpy().tolist() == [101] * 3


def test_every_configuration_runs_under_all_checks(sim):
    racy = SOURCE.replace("BARRIER", "if (THREADS < 128) __syncthreads()")
    (add_sums, _), (y, x) = summing(source=racy), operands()
    with pytest.raises(lw.errors.KernelFault, match="threads=128") as caught:
        add_sums(y, x)
    assert caught.value.kind in ("race", "init")
    assert y.numpy().tolist() == [1] * 3


def test_restoring_does_not_hide_an_unwritten_input(sim):
    late = RIGHT.replace(
        "if (threadIdx.x) return;", "if (threadIdx.x) return; if (THREADS < 64) y[blockIdx.x] = 0;"
    )
    late = late.replace(
        "    for (int i = 0;", "    if (y[blockIdx.x] < 0) return;\n    for (int i = 0;"
    )
    with lw.sim.checks("init"):
        y, x = lw.empty(3, dtype="float32"), operands()[1]
    with pytest.raises(lw.errors.KernelFault, match="threads=64"):
        summing(source=late)[0](y, x)


def test_a_configuration_with_another_result_is_an_error(gpu):
    wrong = RIGHT.replace("i < THREADS;", "i < min(THREADS, 64);")
    (add_sums, _), (y, x) = summing(source=wrong), operands()
    with pytest.raises(RuntimeError, match=r"threads=128 and threads=32 disagree about y: 3 of 3"):
        add_sums(y, x)
    assert y.numpy().tolist() == [1] * 3
    assert summing(source=wrong, rtol=0.5)[0].tune(y, x).trials
    assert summing(source=wrong, scratch=["y"])[0].tune(y, x).trials


def test_results_that_are_only_rounding_noise_agree(gpu):
    @lw.autotune({"order": [1, -1]}, quiet=True)
    def residual(x, order):
        a, b, c = lw.unstack(x[::order])
        return a + b + c

    x = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    x[2] = -x[0] - x[1]
    assert np.abs(residual(lw.asarray(x)).numpy()).max() < 1e-6


def test_a_reference_decides(gpu):
    def reference(y, x):
        y += lw.sum(x, axis=1)

    y, x = operands()
    summing(reference=reference)[0](y, x)
    assert y.numpy().tolist() == [101] * 3
    with pytest.raises(RuntimeError, match="threads=32 and the reference disagree about y"):
        summing(reference=lambda y, x: None)[0](y, x)


def test_the_fastest_wins_and_is_remembered_by_source_and_card(sim, timed, monkeypatch):
    def winner(seconds, **options):
        (add_sums, runs), (y, x) = summing(**options), operands()
        timed(runs, dict(zip(THREADS["threads"], seconds, strict=True)))
        add_sums(y, x)
        assert y.numpy().tolist() == [101] * 3
        (tuning,) = add_sums.tunings
        assert f"The fastest is threads={runs[-1]}" in str(tuning)
        return runs[-1], tuning.is_remembered

    assert winner([3, 1, 2]) == (64, False)
    assert winner([1, 2, 3]) == (64, True)
    # Only a loser's code differs.
    changed = RIGHT.replace("float part = 0;", "float part = 0; if (THREADS == 128) __syncwarp();")
    assert winner([3, 2, 1], source=changed) == (128, False)
    monkeypatch.setattr(
        sim, "description", type(sim.description)("Another", sim.description.limits)
    )
    assert winner([1, 2, 3]) == (32, False)


def test_an_output_that_is_left_unwritten_does_not_pass_for_the_last_one(sim, timed):
    kernel = lw.RawKernel("__global__ void one(float* y) { y[threadIdx.x] = 1; }", "one")

    @lw.autotune({"threads": [64, 32]})
    def ones(threads):
        kernel[1, threads](y := lw.empty(64, dtype="float32"))
        return y

    with pytest.raises(RuntimeError, match=r"the result: 32 of 64 .* got nan"):
        ones()


def test_a_function_on_cpu_is_timed_with_a_progress_bar(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := io.StringIO())

    @lw.autotune({"step": [1, 500]})
    def double(x, *, step):
        for start in range(0, 500, step):
            x[start : start + step] *= 2

    double(x := lw.ones(500, device="cpu"))
    assert (double.tunings[0].winner, x.numpy().max()) == ({"step": 500}, 2)
    assert "Timing double" in terminal.getvalue()


@pytest.mark.parametrize(
    ("key", "count"), [(None, 3), (["y"], 2), ([], 1), (lambda x: x.shape[1] > 64, 2)]
)
def test_keys(sim, key, count):
    add_sums, _ = summing(key=key)
    for shape in [(3, 100), (3, 10), (2, 100), (3, 100)]:
        add_sums(*operands(*shape))
    assert len(add_sums.tunings) == count


@lw.kernel
def increment(x, step):
    i = cuda.grid(1)
    if i < x.size:
        x[i] += step


def incrementing(outside=None):
    @lw.autotune({"threads": [32, 64]}, quiet=True)
    def add(x, step=1.0, *, threads):
        for each in (x, x[1:]) if outside is None else (x, outside):
            increment[(len(each) + threads - 1) // threads, threads](each, step)
        return x

    return add


def test_dtypes_are_in_the_key_and_floats_are_not(sim):
    add = incrementing()
    for dtype, step in [("float32", 1.0), ("float32", 2.0), ("float64", 2.0)]:
        add(lw.zeros(4, dtype=dtype), step)
    assert len(add.tunings) == 2


def test_overlapping_views_and_tensors_from_outside_are_restored(gpu):
    x, outside = lw.zeros(8)[::-2], lw.zeros(3)
    assert incrementing()(x).numpy().tolist() == [1, 2, 2, 2]
    incrementing(outside)(x)
    assert outside.numpy().tolist() == [1] * 3


def test_other_libraries_arrays_are_restored(sim):
    torch = pytest.importorskip("torch")
    for x in (np.zeros(3), torch.zeros(3)):
        assert incrementing()(x).tolist() == [1, 2, 2]


def test_cupy_arrays_are_restored(card):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        assert incrementing()(cupy.zeros(3)).tolist() == [1, 2, 2]


def test_a_tape_sees_only_the_real_call(gpu):
    x, y = lw.ones(3), lw.ones(3)
    with lw.GradientTape() as tape:
        tape.watch(x)
        product = lw.sum(x * y)
    incrementing().tune(y)
    assert tape.gradient(product, x).numpy().tolist() == [1] * 3


def test_in_a_traced_function_it_is_tuned_at_the_first_run(gpu):
    add = incrementing()

    def step(x):
        y = add(x * 2)
        add(x)
        return y + x

    traced, x = lw.function(step), lw.zeros(3)
    assert [traced(x).numpy().tolist() for _ in range(2)] == [[2, 4, 4], [5, 10, 10]]
    assert len(add.tunings) == 1
    assert "Deferred" not in str(lw.function(step).graph(x))


def test_under_custom_op(gpu):
    @lw.custom_op
    @lw.autotune({"threads": [2048, 64]}, quiet=True)
    def plus(x, step: float = 3.0, *, threads: int):
        increment[1, threads](y := x.copy(), step)
        return y

    assert list(plus.definition.attrs) == ["T", "step"]
    assert_close(lw.function(plus)(lw.ones(5)), np.full(5, 4.0))


def test_no_configuration_fits(gpu):
    with pytest.raises(lw.errors.LaunchError, match=r"(?s)threads=2048: .* threads=4096: "):
        summing({"threads": [2048, 4096]})[0](*operands())


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([], {}, "1 to 4096"),
        ({"threads": range(10**4), "padding": range(10**4)}, {}, "1 to 4096"),
        ([128, 256], {}, "as in"),
        ({"threads": 128}, {}, "as in"),
        ({"block": [1]}, {}, "has 'block', but add_sums takes y, x"),
        ({"y": [1]}, {}, "must be last"),
        (THREADS, {"key": "x"}, "lists of names"),
        (THREADS, {"key": ["n"]}, "key has 'n'"),
        (THREADS, {"scratch": ["z"]}, "scratch has 'z'"),
    ],
)
def test_bad_options(configs, options, message):
    with pytest.raises(lw.errors.Error, match=message):
        summing(configs, **options)


def test_a_kernel_is_not_a_function():
    with pytest.raises(TypeError, match="function that launches"):
        lw.autotune(THREADS)(increment)
