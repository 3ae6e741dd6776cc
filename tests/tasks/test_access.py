"""Who gets into a server, and where its password goes."""

import os
import urllib.request

import pytest
from prefect import settings
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from ckptflow.tasks.client import access, connection
from ckptflow.tasks.client.server.gate import Gate

STACK = access.Server("http://127.0.0.1:4200/api", "ckptflow:dummy")


@pytest.fixture(autouse=True)
def _own_home(tmp_path):
    with settings.temporary_settings({settings.PREFECT_HOME: tmp_path}):
        yield


@pytest.mark.parametrize(
    ("host", "origin", "on_loopback", "beyond"),
    [
        ("localhost:9999", "http://localhost:9999", 200, 200),  # through a tunnel
        ("[::1]:4200", None, 200, 200),
        ("192.0.2.1:4200", "http://192.0.2.1:4200", 400, 200),
        ("Node:4200", "http://node:4200", 200, 200),
        ("node:4200", "http://node:8888", 403, 403),
        ("proxy.example", "https://proxy.example", 200, 200),
        ("127.0.0.1:4200", "https://proxy.example", 200, 200),
        ("127.0.0.1:4200", "https://proxy.example:8443", 403, 403),
        ("127.0.0.1:4200", "null", 403, 403),
        ("localhost.other.example", None, 400, 400),
        ("[", None, 400, 400),
        ("", None, 400, 400),
    ],
)
def test_the_gate_knows_its_names_and_its_own_pages(host, origin, on_loopback, beyond):
    gates = [Gate(PlainTextResponse(), ["node", ""], ["proxy.example"], any_address=each) for each in (False, True)]
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    assert [TestClient(gate).post("/", headers=headers).status_code for gate in gates] == [on_loopback, beyond]


def test_the_password_is_kept_unless_others_could_read_it():
    first = access.kept_password()
    assert (access.kept_password(), access.password_file().stat().st_mode & 0o777) == (first, 0o600)
    access.password_file().chmod(0o644)
    assert (access.kept_password() == first, access.password_file().stat().st_mode & 0o777) == (False, 0o600)


@pytest.mark.parametrize(
    ("url", "is_stack"),
    [
        (None, True),
        ("http://127.0.0.1:4200/api/", True),
        ("http://localhost:4200/api", True),
        ("http://127.0.0.1:4201/api", False),
        ("http://other.example:4200/api", False),
    ],
)
def test_the_password_goes_only_to_the_stack_and_only_while_it_runs(url, is_stack):
    with settings.temporary_settings({settings.PREFECT_API_URL: url}):
        with access.claimed_home() as claimed:
            access.publish(STACK, claimed)
            assert connection.known_server() == (STACK if is_stack else access.Server(url))
        (access.stack_folder() / "address").write_text(f"{STACK.url}\n{STACK.password}")  # as after a kill
        assert connection.known_server() == (url and access.Server(url))


def test_the_password_passes_no_proxy(monkeypatch):
    monkeypatch.setattr(os, "environ", {"http_proxy": "http://proxy.example:3128", "no_proxy": "inner.example"})
    with connection.using(STACK):
        hosts = ("127.0.0.1:4200", "inner.example", "other.example")
        assert [bool(urllib.request.proxy_bypass(host)) for host in hosts] == [True, True, False]
