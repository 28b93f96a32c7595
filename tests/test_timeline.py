import itertools
import json
import threading

import numpy as np
import pytest
from numba import cuda

import lanewise as lw
from lanewise.timeline import recorder


@lw.kernel
def increment(x):
    x[cuda.grid(1)] += 1


def named(timeline, kind):
    return [span for span in timeline.spans if span.kind == kind]


def test_it_records_each_kind_of_work_on_its_stream(gpu):
    increment[1, 4](x := lw.zeros(4))
    with lw.profile(quiet=True) as timeline:
        y = lw.asarray(np.ones(1000))
        with gpu.stream():
            increment[1, 4](x)
            increment[1, 4](x)
        (y + y).numpy()
    increment[1, 4](x)
    launches = [(span.name, span.device, span.track) for span in named(timeline, "launch")]
    assert launches.count(("increment", str(gpu), "stream 1")) == 2
    assert [track for name, _, track in launches if name != "increment"] == ["default stream"]
    copies = [(span.name, span.nbytes) for span in named(timeline, "copy")]
    assert copies == [("to the device", 8000), ("to the host", 8000)]
    (add,) = (span for span in named(timeline, "op") if span.name == "Add")
    assert add.detail == f"float64[1000] on {gpu}, float64[1000] on {gpu}"
    assert [change.nbytes for change in timeline.memory] == [8192, 8192, -8192]
    assert timeline.memory[-1].in_use == gpu.allocator_stats().bytes_in_use


def test_a_launch_is_timed_when_it_runs_and_nothing_waits_for_it(sim):
    gate = threading.Event()
    increment[1, 4](x := lw.zeros(4))
    with lw.profile(quiet=True) as timeline:
        sim.default_stream.add_callback(lambda: gate.wait(20))
        increment[1, 4](x)
        with timeline.range("held"):
            assert not sim.default_stream.is_idle()
            gate.wait(0.05)
        gate.set()
    ((launch,), (held,)) = named(timeline, "launch"), named(timeline, "range")
    assert launch.start > held.start + held.seconds / 2


def test_traced_functions_and_other_threads_are_seen(device):
    @lw.function
    def fused(x):
        return lw.tanh(x) + x

    for _ in range(3):
        fused(x := lw.ones(4))
    with lw.profile(quiet=True) as timeline:
        (thread := threading.Thread(target=fused, args=[x], name="helper")).start()
        thread.join()
    (call,) = (span for span in named(timeline, "op") if span.name == "fused")
    assert call.track.startswith("helper")
    assert len(named(timeline, "launch")) == (device.type == "GPU")


def test_it_prints_a_summary(sim, capsys):
    with lw.profile():
        for _ in range(3):
            lw.exp(lw.asarray(np.ones(512, np.float32)))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert any(row[-4:-2] == ["Exp", "3"] for row in rows)
    assert any("device" in row and row[-2:] == ["6.0", "KiB"] for row in rows)
    assert any("(simulated)," in row for row in rows)


def test_the_trace_follows_the_trace_event_format(gpu, tmp_path):
    name = 'a "name",\n\\ with \udcff in it'
    with lw.profile(tmp_path / "trace.json", quiet=True) as timeline, timeline.range(name):
        for _ in range(20):
            lw.sum(lw.ones(100) * 2).numpy()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X", "C", "M"}
    slices = [event for event in events if event["ph"] == "X"]
    assert (len(slices), slices[0]["name"]) == (len(timeline.spans), name)
    tracks = {(x["pid"], x["tid"]) for x in events if x["name"] == "thread_name"}
    assert {(x["pid"], x["tid"]) for x in slices} <= tracks
    # A viewer drops a slice that straddles the end of another on its track.
    for first, second in itertools.combinations(slices, 2):
        end, inner_end = (round((x["ts"] + x["dur"]) * 1000) for x in (first, second))
        assert first["tid"] != second["tid"] or not round(second["ts"] * 1000) < end < inner_end


def test_records_past_the_limit_are_counted(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_RECORDS", 10)
    x = lw.ones(2)
    with lw.profile(quiet=True) as timeline:
        for _ in range(25):
            x = x + x
    assert len(timeline.spans) == 10
    assert "15 records past" in timeline.summary()


def test_misuse_and_errors_leave_it_usable(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"), lw.profile(tmp_path / "a" / "b"):
        pytest.fail("the work must not start")
    with (
        pytest.raises(lw.errors.FailedPreconditionError, match="already"),
        lw.profile(),
        lw.profile(),
    ):
        pass
    with lw.profile(quiet=True) as timeline:
        pass
    assert not timeline.spans
    assert "where" in timeline.summary()


def test_a_fault_is_raised_as_without_it(sim):
    with lw.profile(quiet=True) as timeline:
        increment[1, 5](lw.zeros(4))
    assert len(named(timeline, "launch")) == 1
    with pytest.raises(lw.errors.KernelFault):
        sim.synchronize()
