import functools
import os
import zipfile
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest

import lanewise as lw
from lanewise import errors
from tests.files.helpers import append, read, serving, write

ARRAYS = {"a": np.arange(50_000), "b": np.ones(3)}


class Pages(SimpleHTTPRequestHandler):
    def send_head(self):
        return self.send_error(403) if "private" in self.path else super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site(tmp_path):
    pytest.importorskip("aiohttp")
    with serving(functools.partial(Pages, directory=tmp_path)) as server:
        yield f"127.0.0.1:{server.server_port}"


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz"])
def test_a_web_server_that_ignores_ranges(site, tmp_path, name):
    lw.save(tmp_path / name, ARRAYS)
    loaded = lw.load(f"http://{site}/{name}?download=true")
    assert all(np.array_equal(loaded[key].numpy(), ARRAYS[key]) for key in ARRAYS)


def test_a_refusal_is_not_called_a_missing_file_and_shows_no_password(site):
    with pytest.raises(errors.MissingFileError):
        read(f"http://{site}/absent")
    with pytest.raises(errors.FileError, match="403") as caught:
        read(f"http://me:secret@{site}/private")
    assert not isinstance(caught.value, FileNotFoundError)
    assert "secret" not in str(caught.value)


def test_chained_schemes(tmp_path):
    lw.save(tmp_path / "m.safetensors", ARRAYS)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "m.safetensors", "d/m.safetensors")
    (uri,) = lw.files.glob(f"zip://d/*.safetensors::file://{tmp_path}/all.zip")
    assert lw.load(uri, names="b")["b"].numpy().tolist() == [1, 1, 1]


def test_an_overwrite_during_a_read_is_noticed(tmp_path):
    with lw.files.open_random_access(write(f"local://{tmp_path}/a", b"old")) as file:
        file.check_unchanged()
        (tmp_path / "a").write_bytes(b"new")
        os.utime(tmp_path / "a", (1, 1))
        with pytest.raises(errors.FileChangedError):
            file.check_unchanged()


def test_an_append_that_fsspec_would_turn_into_an_overwrite_is_refused(gcs):
    from lanewise.filesystems import FsspecFileSystem

    gcs.put("a", b"old")
    adapter = FsspecFileSystem("gs", token="anon", endpoint_url=f"http://127.0.0.1:{gcs.port}")
    with (
        pytest.raises(NotImplementedError, match="would overwrite"),
        pytest.warns(UserWarning, match="ppend"),
    ):
        adapter.open_appendable("gs://bucket/a")
    assert read(append("gs://bucket/a", b"new")) == b"oldnew"


def test_a_scheme_whose_package_is_missing(monkeypatch):
    from fsspec.registry import known_implementations

    monkeypatch.setitem(known_implementations, "far", {"class": "no.Such", "err": "Install far"})
    with pytest.raises(errors.UnavailableError, match="far:// needs another package: Install far"):
        read("far://a")
