import os
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from support import environment
from support import s3 as s3_support
from support.hub import StandInHub
from support.prefect_proxy import PrefectProxy
from support.proxy import Proxy
from support.sampling import sampled_tests

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# The libraries read their settings on import, so these come before any test module.
HOME = tempfile.TemporaryDirectory(prefix="ckptflow-tests-")
HUB = StandInHub()
S3_PROXY = Proxy()
environment.isolate(Path(HOME.name), HUB.endpoint, S3_PROXY.endpoint)


class _RootIsAFolder:
    """pytest would import the root as a package, which fails under a name such as ckptflow-main."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(_RootIsAFolder())  # the hooks of this file reach only the folders below it


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items[:] = sampled_tests(items)


def pytest_unconfigure():
    HUB.close()
    S3_PROXY.close()
    HOME.cleanup()


@pytest.fixture(autouse=True)
def _own_cache_and_quick_retries(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "CKPTFLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("ckptflow.storage.retries.DELAYS", (0.0, 0.0))
    monkeypatch.setattr("ckptflow.pipeline.run.direct.RETRY_DELAYS", (0.0,))


@pytest.fixture
def hub():
    HUB.reset()
    return HUB


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3_support.server(tmp_path_factory.mktemp("s3")) as (S3_PROXY.port, client):
        yield client


@pytest.fixture
def s3(s3_server):
    S3_PROXY.reset()
    bucket = s3_support.Bucket(s3_server, S3_PROXY)
    yield bucket
    S3_PROXY.reset()
    bucket.empty()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A Prefect server on a database of its own."""
    from prefect import settings

    from ckptflow.tasks.client.server import embedded

    url = f"sqlite+aiosqlite:///{tmp_path_factory.mktemp('server')}/prefect.db"
    with settings.temporary_settings({settings.PREFECT_SERVER_DATABASE_CONNECTION_URL: url}):
        return embedded.server.__wrapped__()


@pytest.fixture
def client(server):
    """While a test has it, `server` is the configured one."""
    from ckptflow.tasks.client import connection

    with connection.using(server), connection.connect() as connected:
        yield connected


@pytest.fixture(scope="session")
def deployed(server):
    from ckptflow.deployments.register import Changes, register
    from ckptflow.tasks.client import connection

    with connection.using(server), connection.connect() as client:
        register(client, Changes())


@pytest.fixture(scope="session")
def _prefect_proxy(server):
    with PrefectProxy(server.url).running() as running:
        yield running


@pytest.fixture
def prefect_proxy(server, client, _prefect_proxy):
    """Before `server`, with a `client` that goes through it."""
    from prefect.client.orchestration import SyncPrefectClient

    _prefect_proxy.calls = []
    with SyncPrefectClient(_prefect_proxy.url, auth_string=server.password) as _prefect_proxy.client:
        yield _prefect_proxy
    _prefect_proxy.fault = lambda _call: None


@pytest.fixture(scope="session")
def fixtures(tmp_path_factory):
    """The unpacked Megatron fixtures. Tests that change one work on a copy."""
    folder = tmp_path_factory.mktemp("fixtures")
    with tarfile.open(Path(__file__).parent / "fixtures" / "megatron.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def show(capsys):
    def write(title, counts):
        with capsys.disabled():
            print(f"\n{title}", *(f"  {count:6}  {what}" for what, count in counts.items()), sep="\n")

    return write


@pytest.fixture
def llama(tmp_path):
    from support.models import make_llama

    return make_llama(tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out"
