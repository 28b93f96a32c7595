import asyncio
import os
from types import SimpleNamespace

import pytest

import lanewise as lw
from tests.files import fake_gcs
from tests.files.helpers import serving

# gcsfs would otherwise probe the cloud's metadata address, even when anonymous.
os.environ |= {
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


@pytest.fixture
def connect():
    """Point gs:// at a port of this machine, and at a closed one afterwards."""
    pytest.importorskip("gcsfs")

    def to(port, **options):
        lw.files.configure("gs", token="anon", endpoint_url=f"http://127.0.0.1:{port}", **options)

    yield to
    to(9)


@pytest.fixture
def gcs(connect, monkeypatch):
    """The fake's storage, behind gs://bucket. gcsfs retries without its pauses."""
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    with serving(fake_gcs.Handler) as server:
        server.storage = fake_gcs.Storage()
        server.storage.port = server.server_port
        connect(server.server_port)
        yield server.storage


@pytest.fixture
def emulator(connect):
    servers = pytest.importorskip("gcp_storage_emulator.server")
    server = servers.create_server("127.0.0.1", 0, in_memory=True, default_bucket="bucket")
    server.start()
    connect(server._api._httpd.server_port)
    yield
    server.stop()


@pytest.fixture
def cache():
    yield lw.files.configure_cache("64KiB", block_size=4096)
    lw.files.configure_cache()
