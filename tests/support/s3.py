"""A real S3 server on loopback: moto, or the MinIO program that TEST_MINIO names."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager

from ckptflow.tests.support.environment import S3_KEY, S3_SECRET

MINIO = os.environ.get("TEST_MINIO")
START_SECONDS = 180


@contextmanager
def server(folder):
    """Yields its port, and a client that goes straight to it."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    minio = [MINIO, "server", folder / "data", "--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certs"]
    env = {"MINIO_ROOT_USER": S3_KEY, "MINIO_ROOT_PASSWORD": S3_SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(minio if MINIO else moto, env=os.environ | env, stdout=log, stderr=log)
    try:
        config = Config(retries={"total_max_attempts": 1})
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config)
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                client.list_buckets()
                break
            except (BotoCoreError, ClientError):
                assert process.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline
                time.sleep(0.2)
        yield port, client
    finally:
        process.kill()
        process.wait()


class Bucket:
    """A new bucket. Jobs reach it through `proxy`; these methods do not."""

    def __init__(self, client, proxy):
        self.client, self.proxy, self.name = client, proxy, f"test-{uuid.uuid4().hex}"
        client.create_bucket(Bucket=self.name)

    def url(self, prefix):
        return f"s3://{self.name}/{prefix}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def publish(self, prefix, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return self.url(prefix)

    def list(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def snapshot(self, prefix, but="ckptflow.json"):
        names = [key.removeprefix(f"{prefix}/") for key in self.list(f"{prefix}/")]
        return {name: self.get(f"{prefix}/{name}") for name in names if name != but}

    def open_uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])]

    def leftovers(self):
        """All that jobs left beside their destinations."""
        return [key for key in self.list() if ".ckptflow/" in key] + self.open_uploads()

    def empty(self):
        for key in self.list():
            self.delete(key)
