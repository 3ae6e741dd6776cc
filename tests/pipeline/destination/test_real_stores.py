"""Jobs on stores that behave as Ceph, R2, GCS and AWS are reported to, through the proxy."""

import base64
import hashlib
import ssl
from itertools import count

import pytest
from werkzeug.serving import make_ssl_devcert

from ckptflow import BadInputError, TransientError
from ckptflow.storage.retries import Retrier
from ckptflow.storage.s3.s3_client import Key, S3Client
from ckptflow.storage.uploads import s3_assembly
from support import stores
from support.jobs import After, made, run, snapshot
from support.models import make_llama
from support.proxy import Proxy

pytestmark = pytest.mark.s3

LOCK = ".out.ckptflow/lock"
LOCKING = [stores.ceph, stores.refusing_conditions, stores.ignoring_conditions]
UNEVEN = {"to": "megatron-ranks", "unit_size": 7_000_000, "validate": "none"}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """18 MB, so that a file has several parts, and its output."""
    folder = tmp_path_factory.mktemp("large")
    source = make_llama(folder / "llama", hidden_size=128, vocab_size=16_000)
    return source, snapshot(made(source, folder / "out", **UNEVEN))


def no_weight_may_move():
    return After(0, lambda: pytest.fail("A weight was written."))


@pytest.mark.parametrize("store", LOCKING)
def test_the_lock_works_and_keeps_a_second_job_out(s3, llama, store):
    def compete():
        with pytest.raises(BadInputError, match=r"Another job .* is writing"):
            run(llama, s3.url("out"), layers=1, overwrite=True)
        competed.append(True)

    s3.proxy.store, competed = store, []
    run(llama, s3.url("out"), progress=After(1, compete))
    assert (competed, s3.snapshot("out"), s3.leftovers()) == ([True], snapshot(llama), [])
    if store is stores.ceph:
        writes = [request for request in s3.proxy.requests if request.method == "PUT" and LOCK in request.path]
        assert all(any(name in request.headers for name in stores.CONDITIONS) for request in writes)


@pytest.mark.parametrize("store", LOCKING)
def test_a_dead_lock_is_taken_and_a_lost_one_noticed(s3, llama, store):
    s3.proxy.store = store
    s3.put(LOCK, b'{"host": "", "machine": "", "process": 7, "started": "", "token": "", "seconds": 0}')
    with pytest.raises(BadInputError, match="has taken over"):
        run(llama, s3.url("out"), progress=After(1, lambda: s3.put(LOCK, b"theirs")))
    assert (s3.list("out/"), s3.get(LOCK)) == ([], b"theirs")


@pytest.mark.parametrize("replaces", [False, True])
def test_r2_gets_equal_parts_which_it_still_copies(s3, large, llama, monkeypatch, replaces):
    monkeypatch.setattr(s3_assembly, "EQUAL_PART", 0)
    if replaces:
        s3.publish("out", llama)
    s3.proxy.store = stores.R2()
    run(large[0], s3.url("out"), overwrite=True, **UNEVEN)
    assert large[1].items() <= s3.snapshot("out").items()
    assert s3.leftovers() == []
    assert any("/units/" in request.headers.get("x-amz-copy-source", "") for request in s3.proxy.requests)


def test_gcs_gets_plain_bodies_over_tls_and_no_copies_of_parts(s3, large, llama, tmp_path, monkeypatch):
    certificate, key = make_ssl_devcert(str(tmp_path / "tls"), host="localhost")
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    proxy = Proxy(s3.proxy.port, tls)
    proxy.store = stores.gcs
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    s3.publish("out", llama)
    try:
        run(large[0], s3.url("out"), overwrite=True, **UNEVEN)
    finally:
        proxy.close()
    assert large[1].items() <= s3.snapshot("out").items()
    assert s3.leftovers() == []
    last = [request for request in proxy.requests if request.path.endswith("/out/ckptflow.json")][-1]
    assert base64.b64decode(last.headers["Content-MD5"]) == hashlib.md5(s3.get("out/ckptflow.json")).digest()


@pytest.mark.parametrize(
    ("refused", "to_s3"),
    [("/out/", True), ("uploadId", True), ("uploadId", False)],
    ids=["the destination", "parts at the destination", "parts in staging"],
)
def test_what_a_job_cannot_do_without_is_refused_before_any_weight_moves(s3, large, tmp_path, out, refused, to_s3):
    s3.proxy.fault = lambda request: (
        (403, "AccessDenied") if request.method in ("PUT", "POST") and refused in request.path else None
    )
    destination, staging = (s3.url("out"), tmp_path / "staging") if to_s3 else (out, s3.url("work"))
    with pytest.raises(BadInputError, match="refused access"):
        run(large[0], destination, staging=staging, progress=no_weight_may_move())
    assert (s3.list(), s3.open_uploads()) == ([], [])


def test_a_staged_object_that_changes_while_it_is_copied_is_not_published(s3, large):
    def change(request):
        if "/units/" in (source := request.headers.get("x-amz-copy-source", "")):
            s3.put(key := source.partition("/")[2], s3.get(key)[::-1] if next(copies) == 0 else s3.get(key))

    s3.proxy.fault, copies = change, count()
    with pytest.raises(BadInputError, match="changed during the job"):
        run(large[0], s3.url("out"), validate="none")
    assert s3.list("out/") == []


@pytest.mark.parametrize("deafness", [True, "after continue"])
def test_an_upload_that_meets_silence_is_sent_again_and_then_given_up(s3, monkeypatch, deafness):
    client, key, content = S3Client(Retrier()), Key(s3.name, "part"), bytearray(12 << 20)  # more than sockets hold
    client.put(key, b"")
    monkeypatch.setattr(client._connection, "_silence", 0.2)
    s3.proxy.is_deaf = lambda _request: deafness
    with pytest.raises(TransientError, match="did not answer a request to put_object"):
        client.put(key, content)
    assert (s3.proxy.injected["deafness"], s3.get("part")) == (3, b"")


@pytest.mark.parametrize(
    ("code", "message", "advice"),
    [
        ("AccessDenied", "User: x is not authorized to perform: kms:Decrypt on resource: y", "kms:GenerateDataKey"),
        ("InvalidObjectState", "The operation is not valid for the object's storage class", "archived"),
        ("RequestTimeTooSkewed", "The difference between the request time and the current time is too large", "clock"),
        ("AccessDenied", "with an explicit deny in a VPC endpoint policy", "may not get_object"),
    ],
)
def test_a_403_shows_the_server_s_reason(s3, llama, out, code, message, advice):
    source = s3.publish("source", llama)
    s3.proxy.fault = lambda request: (403, code, message) if "Range" in request.headers else None
    with pytest.raises(BadInputError, match=rf"\({code}: {message}\).*{advice}"):
        run(source, out)
