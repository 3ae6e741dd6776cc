"""Pasted tokens and keys, and role credentials from a stand-in on loopback."""

import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants

from ckptflow import BadInputError, TransientError
from ckptflow.storage.retries import Retrier
from ckptflow.storage.s3.s3_client import Key, S3Client
from support.environment import S3_KEY, S3_SECRET
from support.jobs import refuses, run
from support.proxy import Server

PASTED = {
    "SECRET\u200b": "a zero width space",
    "\ufeffSECRET": "a zero width no-break space",
    "\u201cSECRET\u201d": "a left double quotation mark",
    "SECRET\xa0VALUE": "a no-break space",
}


def refusal(source, out):
    with pytest.raises(BadInputError, match="as pasted text may") as error:
        run(source, out)
    assert "SECRET" not in str(error.value).replace("AWS_SECRET", "")
    return str(error.value)


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE"])
def test_a_pasted_aws_variable_is_named_and_not_shown(out, monkeypatch, name):
    for value, character in (PASTED | {"SECRET\n": "a line break", "SECRET ": "a space"}).items():
        monkeypatch.setenv(name, value)
        assert refusal("s3://bucket/model", out).startswith(f"{name} has {character}")


def test_so_is_a_pasted_key_in_a_profile_or_for_s3fs(out, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[default]\naws_access_key_id = a\naws_secret_access_key = SECRET\n  VALUE\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    S3Client(Retrier())  # the variables win, so the file does not matter
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "aws_secret_access_key in the AWS profile has a line break" in refusal("s3://bucket/model", out)
    monkeypatch.setattr("fsspec.config.conf", {"s3": {"key": "a", "secret": "SECRET\r"}})
    assert "s3fs setting secret" in refusal("s3://bucket/model", out)


def test_a_pasted_hub_token_is_named_and_not_shown(hub, llama, out, tmp_path, monkeypatch):
    for value, character in (PASTED | {"Bearer SECRET": "a space"}).items():
        monkeypatch.setenv("HF_TOKEN", value)
        assert refusal("hf://org/model", out).startswith(f"HF_TOKEN has {character}")
    assert "HF_TOKEN has a space" in refusal(llama, "hf://org/model")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(path := tmp_path / "token"))
    path.write_text("SECRET", "utf-8-sig")
    assert refusal("hf://org/model", out).startswith(f"The token in {path} has")
    path.write_text("SECRET", "utf-16")
    refuses("token is not UTF-8 text", "hf://org/model", out)


def test_a_hub_token_that_is_only_broken_over_lines_works(hub, llama, out, monkeypatch):
    hub.publish("org/model", llama)
    monkeypatch.setenv("HF_TOKEN", " hf_first\r\nsecond\n")
    run("org/model", out, dry_run=True)
    assert {read.token for read in hub.reads} == {None, "Bearer hf_firstsecond"}


class Role(BaseHTTPRequestHandler):
    """Serves an instance's paths and a container's."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        expiry = (datetime.now(UTC) + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%M:%SZ")
        keys = {"AccessKeyId": S3_KEY, "SecretAccessKey": S3_SECRET, "Token": "", "Expiration": expiry}
        is_keys = self.path.endswith("/role")
        fails = is_keys and self.server.failures > 0
        self.server.failures -= fails
        self.send_response(500 if fails else 200)
        self.end_headers()
        self.wfile.write(b"" if fails else json.dumps(keys).encode() if is_keys else b"role")

    do_PUT = do_GET  # noqa: N815


@pytest.fixture(params=["instance", "container"])
def role(request, s3, monkeypatch):
    with Server(("127.0.0.1", 0), Role) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        if request.param == "instance":
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
            monkeypatch.setenv("AWS_METADATA_SERVICE_TIMEOUT", "30")
        else:
            monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{address}/role")
            monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.RETRY_ATTEMPTS", 1)
            monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
        for kind in ("advisory", "mandatory"):  # so that each request needs new ones
            monkeypatch.setattr(f"botocore.credentials.RefreshableCredentials._{kind}_refresh_timeout", 7200)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.delenv(name)
        yield server
        server.shutdown()


@pytest.mark.s3
def test_role_credentials_are_asked_for_again_at_first_and_when_they_expire(s3, role, caplog):
    client, key = S3Client(Retrier()), Key(s3.name, "object")
    for content in (b"first", b"refreshed"):
        role.failures = 2
        client.put(key, content)
        assert (role.failures, s3.get("object")) == (0, content)
    refusals = [(400, "ExpiredToken")]
    s3.proxy.fault = lambda _request: refusals.pop() if refusals else None
    client.put(key, b"renewed")
    assert (refusals, s3.get("object")) == ([], b"renewed")
    role.failures = 99
    with pytest.raises(TransientError, match="could not be fetched"):
        client.put(key, b"")
    assert "Traceback" not in caplog.text
