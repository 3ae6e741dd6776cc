"""How real S3 stores are reported to differ from the test servers. Each is a `store` for the proxy."""

import re
from collections import defaultdict
from urllib.parse import parse_qs, quote

from ckptflow.tests.support.environment import S3_KEY, S3_SECRET

CONDITIONS = ("If-Match", "If-None-Match")
NOT_IMPLEMENTED = (501, "NotImplemented", "A header you provided implies functionality that is not implemented")


def ceph(request):
    """Also DigitalOcean Spaces."""
    is_quoted = request.method == "PUT" and '"' in request.headers.get("If-Match", "")
    return (412, "PreconditionFailed") if is_quoted else None


def refusing_conditions(request):
    return NOT_IMPLEMENTED if request.method == "PUT" and any(name in request.headers for name in CONDITIONS) else None


def ignoring_conditions(request):
    if request.method == "PUT" and any(name in request.headers for name in CONDITIONS):
        _forward_without(request, CONDITIONS)


def gcs(request):
    if "aws-chunked" in request.headers.get("Content-Encoding", "") or "x-amz-checksum-crc32" in request.headers:
        return 403, "SignatureDoesNotMatch"
    if "partNumber" in request.path and "x-amz-copy-source" in request.headers:
        return 400, "NotImplemented"
    return ignoring_conditions(request)


class R2:
    """It looks at the sizes of the parts only when the upload is completed."""

    def __init__(self):
        self.objects, self.parts = {}, defaultdict(dict)

    def __call__(self, request):
        path, _, query = request.path.lstrip("/").partition("?")
        arguments = {name: values[0] for name, values in parse_qs(query).items()}
        if "partNumber" in arguments:
            if "x-amz-copy-source-if-match" in request.headers:
                return NOT_IMPLEMENTED
            self.parts[arguments["uploadId"]][int(arguments["partNumber"])] = self._size(request)
        elif request.method == "PUT":
            self.objects[path] = self._size(request)
        elif request.method == "POST" and "uploadId" in arguments:
            sizes = [size for _, size in sorted(self.parts[arguments["uploadId"]].items())]
            if len(set(sizes[:-1])) > 1 or sizes[-1] > sizes[0]:
                return 400, "InvalidPart", "All non-trailing parts must have the same length."
            self.objects[path] = sum(sizes)
        return None

    def _size(self, request):
        if span := request.headers["x-amz-copy-source-range"]:
            first, last = map(int, re.findall(r"\d+", span))
            return last + 1 - first
        source = request.headers["x-amz-copy-source"]
        return self.objects[source.lstrip("/")] if source else request.size


def _forward_without(request, names):
    """MinIO checks the signature, which covers these headers."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    for name in (*names, "Authorization", "X-Amz-Date"):
        del request.headers[name]
    again = AWSRequest(request.method, f"http://{request.headers['Host']}{quote(request.path)}", dict(request.headers))
    SigV4Auth(Credentials(S3_KEY, S3_SECRET), "s3", "us-east-1").add_auth(again)
    for name in ("Authorization", "X-Amz-Date"):
        request.headers[name] = again.headers[name]
