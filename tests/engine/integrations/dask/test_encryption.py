"""Dask's client is a mock throughout, so no test opens a connection."""

from unittest.mock import MagicMock

import pytest

from burnish.engine.integrations.dask.connection import ALLOW_UNENCRYPTED, WorkerInfo, connect_to_cluster
from burnish.engine.integrations.dask.remote_job import find_rejection_reason
from support.errors import raises_code

distributed = pytest.importorskip("distributed")


@pytest.fixture(autouse=True)
def connected_addresses(monkeypatch):
    addresses = []

    class MockClient:
        def __init__(self, address, **options):
            addresses.append(address)

        def close(self):
            pass

    monkeypatch.setattr(distributed, "Client", MockClient)
    monkeypatch.delenv(ALLOW_UNENCRYPTED, raising=False)
    return addresses


@pytest.mark.parametrize("address", ["tcp://192.0.2.1:8786", "gpu.invalid:8786", "ws://127.0.0.1.invalid:80"])
def test_an_unencrypted_remote_scheduler_needs_the_environment_variable(address, connected_addresses, monkeypatch):
    with raises_code("unencrypted_connection"), connect_to_cluster(address):
        pass
    assert not connected_addresses
    monkeypatch.setenv(ALLOW_UNENCRYPTED, "1")
    with connect_to_cluster(address):
        assert connected_addresses == [address]


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:1", "localhost:1", "tcp://[::1]:1", "tls://gpu.invalid:8786"])
def test_loopback_and_tls_are_accepted(address, connected_addresses):
    with connect_to_cluster(address):
        assert connected_addresses == [address]


def test_an_unencrypted_remote_worker_receives_nothing():
    cluster = MagicMock()
    assert "unencrypted" in find_rejection_reason(
        cluster, WorkerInfo("remote", "tcp://192.0.2.1:1", "192.0.2.1", "work"), None
    )
    assert not cluster.mock_calls
