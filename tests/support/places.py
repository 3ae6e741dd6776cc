"""A destination on disk, on S3 or on the Hub, whose files a test can read and change."""

import pytest

from ckptflow.tests.support.jobs import snapshot

KINDS = ["disk", pytest.param("s3", marks=pytest.mark.s3), "hub"]


def open_place(request):
    """For a fixture whose parameters are `KINDS`."""
    kind, fixture = {"disk": (OnDisk, "out"), "s3": (OnS3, "s3"), "hub": (OnHub, "hub")}[request.param]
    return kind(request.getfixturevalue(fixture))


class OnDisk:
    def __init__(self, folder):
        self.location = folder

    def files(self):
        return snapshot(self.location, but=None)

    def put(self, files):
        for name, content in files.items():
            (self.location / name).parent.mkdir(parents=True, exist_ok=True)
            (self.location / name).write_bytes(content)


class OnS3:
    def __init__(self, bucket):
        self.bucket, self.location = bucket, bucket.url("out")

    def files(self):
        return self.bucket.snapshot("out", but=None)

    def put(self, files):
        for name, content in files.items():
            self.bucket.put(f"out/{name}", content)


class OnHub:
    REPOSITORY = "org/out"

    def __init__(self, hub):
        self.hub, self.location = hub, f"hf://{self.REPOSITORY}"

    def files(self):
        return dict(self.hub.files(self.REPOSITORY)) if self.REPOSITORY in self.hub.history else {}

    def put(self, files):
        self.hub.commit(self.REPOSITORY, self.files() | files)
