"""The server of `ckptflow up`: Prefect's own, with its UI and its scheduler."""

import sys

from prefect.server.api.server import create_app
from starlette.middleware.trustedhost import TrustedHostMiddleware

from ..flows.children import serve

if __name__ == "__main__":
    descriptor, *host_names = sys.argv[1:]
    app = create_app(final=True)
    # Without a password, a web page whose own name resolves to this machine must not be able to start jobs.
    serve(TrustedHostMiddleware(app, host_names) if host_names else app, int(descriptor))
