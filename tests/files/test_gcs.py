import gc
import gzip
import io
import time

import numpy as np
import pytest

import lanewise as lw
from lanewise import errors, files
from tests.files.helpers import append, read, write
from tests.processes import output_of, python

URI = "gs://bucket/a"
OLD, NEW = (np.random.default_rng(seed).bytes(20_000) for seed in range(2))
ALWAYS = 6


def settings(gcs):
    return {"FSSPEC_GS_TOKEN": "anon", "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{gcs.port}"}


@pytest.fixture(params=["direct", "cached"])
def either_way(request):
    if request.param == "cached":
        request.getfixturevalue("cache")


@pytest.mark.parametrize(
    ("uri", "error", "message"),
    [
        ("gs://", errors.InvalidArgumentError, "names no bucket"),
        ("gs:///a", errors.InvalidArgumentError, "names no bucket"),
        ("gs://bucket", errors.IsDirectoryError, "is a directory"),
        ("gs://bucket/absent/", errors.FileError, "gs://bucket/absent/"),
        ("gs://absent/a", errors.MissingFileError, "gs://absent/a"),
    ],
)
def test_uris_without_an_object(gcs, uri, error, message):
    for call in (read, lambda uri: write(uri, b"x"), lambda uri: append(uri, b"x")):
        with pytest.raises(error, match=message):
            call(uri)
    assert not gcs.live


def test_stat_is_remembered_until_it_is_old_or_we_write(gcs, monkeypatch):
    first = int(gcs.put("a", b"1")["generation"])
    assert files.stat(URI).generation == first
    gcs.put("a", b"22")
    assert (files.size(URI), gcs.calls["get"]) == (1, 1)
    later = time.monotonic() + 5
    monkeypatch.setattr("lanewise.filesystems.gcs.stat_cache.monotonic", lambda: later)
    assert files.stat(URI)[:3] == (2, False, first + 1)
    assert files.size(write(URI, b"333")) == 3


@pytest.mark.parametrize(("variable", "value"), [("MAX_ENTRIES", "1"), ("MAX_AGE", "0")])
def test_the_stat_caches_limits(gcs, monkeypatch, variable, value):
    monkeypatch.setenv(f"GCS_STAT_CACHE_{variable}", value)
    for name in "aba":
        gcs.put(name, name.encode() * (1 + gcs.calls["get"]))
        size = files.size(f"gs://bucket/{name}")
    assert size == 3


def test_open_files_share_blocks_until_the_generation_changes(gcs, cache):
    gcs.put("a", OLD)
    for _ in range(2):
        with files.open_random_access(URI) as file:
            assert file.read(5000, 100) + file.read(8000, 500) == OLD[5000:5100] + OLD[8000:8500]
    assert (gcs.calls["download"], gcs.bytes_sent) == (2, 8192)
    gcs.put("a", NEW)
    assert read(URI) == NEW
    assert cache.nbytes == len(NEW)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("keeps_versions", [False, True])
def test_a_file_never_mixes_generations(gcs, keeps_versions):
    gcs.keeps_versions = keeps_versions
    gcs.put("a", OLD)
    with files.open_random_access(URI) as file:
        assert file.read(0, 10) == OLD[:10]
        gcs.put("a", NEW)
        assert read(URI) == NEW
        if keeps_versions:
            assert file.read() == OLD
        else:
            with pytest.raises(errors.FileChangedError, match="was replaced; open the file again"):
                file.read()
    assert read(URI) == NEW


def test_an_overwrite_between_the_blocks_of_one_read(gcs, cache):
    gcs.put("a", OLD)
    gcs.faults["download"] = [None, lambda: gcs.put("a", NEW)]
    with pytest.raises(errors.FileChangedError):
        read(URI)
    assert read(URI) == NEW


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("call", ["get", "download"])
def test_reads_outlast_passing_faults(gcs, call):
    gcs.put("a", OLD)
    gcs.faults[call] = [429, 503, "cut"]
    assert (read(URI), gcs.faults[call]) == (OLD, [])


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("faults", "error", "message"),
    [
        ([503] * ALWAYS, errors.FileError, "Service Unavailable"),
        ([429] * ALWAYS, errors.FileError, "Too Many Requests"),
        (["cut"] * ALWAYS, errors.FileError, "payload is not completed"),
        (["short"], errors.DataLossError, "cut off"),
        ([403], errors.PermissionDeniedError, "Forbidden"),
        ([401], errors.PermissionDeniedError, "Unauthorized"),
    ],
)
def test_lasting_faults_are_named_and_not_cached(gcs, faults, error, message):
    gcs.put("a", OLD)
    gcs.faults["download"] = list(faults)
    with pytest.raises(error, match=f"cannot read {URI}: .*{message}"):
        read(URI)
    assert read(URI) == OLD


def test_appending_sends_only_the_tail_and_keeps_the_properties(gcs):
    gcs.put("a", OLD, contentType="text/plain", metadata={"owner": "me"})
    with files.open_appendable(URI) as file:
        for end in (3, 6):
            file.append(b"new")
            file.flush()
            file.flush()
            assert gcs.live["a"].data == OLD + b"newnew"[:end]
    assert (gcs.bytes_sent, gcs.bytes_received, gcs.calls["compose"]) == (0, 6, 2)
    assert list(gcs.live) == ["a"]
    resource = gcs.resource("a")
    assert (resource["contentType"], resource["metadata"]["owner"]) == ("text/plain", "me")


@pytest.mark.parametrize("before", [b"", b"old"])
@pytest.mark.parametrize("call", ["insert", "compose", "delete"])
@pytest.mark.parametrize("faults", [[429, 503], ["cut"]])
def test_an_append_arrives_once_whatever_is_retried(gcs, before, call, faults):
    if before:
        gcs.put("a", before)
    gcs.faults[call] = list(faults)
    assert (read(append(URI, b"new")), list(gcs.live)) == (before + b"new", ["a"])


@pytest.mark.parametrize("first", [503, "cut"])
def test_a_failed_flush_can_be_repeated(gcs, first):
    gcs.put("a", b"old")
    gcs.faults["compose"] = [first] + [503] * (ALWAYS - 1)
    with files.open_appendable(URI) as file:
        file.append(b"one")
        with pytest.raises(errors.FileError, match="Service Unavailable"):
            file.flush()
        assert list(gcs.live) == ["a"]
        file.append(b"two")
    assert read(URI) == b"oldonetwo"


@pytest.mark.parametrize("call", ["insert", "compose"])
def test_an_append_never_overwrites_another_writer(gcs, call):
    if call == "compose":
        gcs.put("a", b"old")
    gcs.faults[call] = [lambda: gcs.put("a", b"theirs")]
    with files.open_appendable(URI) as file:
        file.append(b"ours")
        with pytest.raises(errors.FileChangedError, match="another writer"):
            file.flush()
    assert (read(URI), list(gcs.live)) == (b"theirsours", ["a"])


def test_an_object_that_is_stored_gzipped(gcs):
    np.save(saved := io.BytesIO(), np.arange(5000))
    gcs.put("a", gzip.compress(saved.getvalue()), contentEncoding="gzip")
    assert lw.load(URI).numpy().tolist() == list(range(5000))
    with pytest.raises(errors.FileError, match="gzipped"):
        append(URI, b"x")


@pytest.mark.parametrize("size", [16 << 20, 40 << 20])
def test_a_large_save_streams_and_outlasts_faults(gcs, size):
    array = np.arange((size - 128) // 4, dtype=np.int32)
    gcs.faults["send"] = [503, None, "cut"]
    lw.save(f"{URI}.npy", array)
    assert np.array_equal(np.load(io.BytesIO(gcs.live["a.npy"].data)), array)
    assert np.array_equal(lw.load(f"{URI}.npy", "sim").numpy(), array)


def test_a_failed_save_leaves_the_old_object(gcs):
    gcs.put("a.npy", OLD)
    gcs.faults["send"] = [None] + [503] * ALWAYS
    with pytest.raises(errors.FileError, match="Service Unavailable"):
        lw.save(f"{URI}.npy", np.zeros(40 << 20, np.uint8))
    gc.collect()
    assert (gcs.live["a.npy"].data, gcs.uploads) == (OLD, {})


def test_an_account_that_may_only_write(gcs):
    gcs.faults = {"get": [403], "list": [403]}
    lw.save(f"{URI}.npy", np.arange(3))
    assert list(gcs.live) == ["a.npy"]


def test_picking_a_tensor_fetches_little_and_small_ones_share_requests(gcs):
    arrays = {"large": np.ones(2**20), **{f"bias{i}": np.full(256, i) for i in range(100)}}
    lw.save(uri := f"{URI}.safetensors", arrays)
    assert lw.load(uri, names=["bias7"])["bias7"].numpy().tolist() == [7] * 256
    assert gcs.bytes_sent < 16_000
    gcs.calls.clear()
    assert len(lw.load(uri)) == 101
    assert gcs.calls["download"] == 4


def test_a_rename_spares_a_source_that_was_replaced_meanwhile(gcs):
    gcs.put("a", OLD)
    gcs.faults["delete"] = [lambda: gcs.put("a", NEW)]
    files.rename(URI, "gs://bucket/b")
    assert (read(URI), read("gs://bucket/b")) == (NEW, OLD)


def test_a_listing_of_many_pages(gcs):
    for name in ["d/", "d/e/f", "dd", *(f"d/{i}" for i in range(8))]:
        gcs.put(name, b"")
    assert files.children("gs://bucket/d") == [*"01234567e"]


def test_a_forked_child_connects_again(gcs):
    gcs.put("a", b"data")
    code = f"""
        import os
        lw.files.configure("gs", token="anon", endpoint_url="http://127.0.0.1:{gcs.port}")
        lw.files.size("{URI}")
        if not os.fork():
            print(lw.files.open_random_access("{URI}").read(), flush=True)
            os._exit(0)
        os.wait()
        print(lw.files.open_random_access("{URI}").read())
    """
    assert output_of(code).split() == ["b'data'"] * 2


def test_a_writer_that_is_left_open_is_flushed_at_exit(gcs):
    gcs.put("a", b"old")
    output_of(f"log = lw.files.open_appendable('{URI}'); log.append(b'new')", **settings(gcs))
    assert gcs.live["a"].data == b"oldnew"


def test_the_command_line(gcs, tmp_path):
    lw.save(f"{URI}.safetensors", {"x": np.ones(3), "other": np.ones(5)})
    (job := tmp_path / "job.py").write_text("def main(x): assert x.shape == (3,); return x + 1")
    arguments = ["compare", job, f"{URI}.safetensors:x", "--runs", 1, "--device", "cpu"]
    done = python("-m", "lanewise", *arguments, **settings(gcs))
    assert done.returncode == 0, done.stderr


def test_without_gcsfs_the_other_schemes_work():
    code = """
        import sys
        sys.modules["gcsfs"] = None
        try:
            lw.load("gs://bucket/a.npy")
        except lw.errors.UnavailableError as error:
            print(error, lw.files.exists("memory://a"))
    """
    assert "pip install 'lanewise[gcs]'" in output_of(code)
