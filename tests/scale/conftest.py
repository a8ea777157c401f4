import secrets

import pytest

from tests.scale.bucket import Bucket, server_with_bucket
from tests.scale.proxy import Proxy
from tests.scale.seaweed import find_weed, point_clients_at


@pytest.fixture(scope="session")
def proxied_seaweed(tmp_path_factory):
    """One for the process, which may leave this package and come back: fsspec keeps its clients, with their address."""
    with server_with_bucket(tmp_path_factory.mktemp("seaweed")) as port, Proxy(port) as proxy:
        yield proxy


@pytest.fixture(scope="package")
def s3_server(proxied_seaweed):
    """Clients in this process and its children reach SeaweedFS through the proxy, and never ask a metadata service."""
    with pytest.MonkeyPatch.context() as patch:
        point_clients_at(proxied_seaweed.url, patch)
        yield proxied_seaweed


@pytest.fixture(scope="package")
def cluster(request, tmp_path_factory):
    """A client of two Dask worker processes, which can reach the S3 server if there is one."""
    import dask
    from distributed import Client, LocalCluster

    if find_weed():
        request.getfixturevalue("s3_server")
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    settings = {"temporary-directory": str(tmp_path_factory.mktemp("dask")), "distributed.comm.timeouts.connect": "5s"}
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GB", **addresses) as workers,
        Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def proxy(s3_server):
    s3_server.reset()
    yield s3_server
    s3_server.reset()


@pytest.fixture
def bucket(proxy):
    return Bucket(proxy.target, secrets.token_hex(4))
