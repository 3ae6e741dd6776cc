import itertools
import shutil

import pytest

from support.service import Gate, Stack

SEEDS = itertools.count(1)
QUIET_BROWSER = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("stack")).running() as running:
        yield running


@pytest.fixture
def model(tmp_path, hub):
    """On the Hub as org/tiny-llama, with weights that no worker has in its cache."""
    from support.models import make_llama

    folder = make_llama(tmp_path / "tiny-llama", seed=next(SEEDS))
    hub.publish("org/tiny-llama", folder)
    return folder


@pytest.fixture
def gate(hub, model):
    # Past the first two units of the second share: they download one at a time, in either order.
    gate = Gate(hub, model, at=0.9)
    yield gate
    gate.open()


@pytest.fixture(scope="module")
def signed_in(stack):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET_BROWSER)
        context = browser.new_context(base_url=stack.url, viewport={"width": 1400, "height": 900})
        context.set_default_timeout(120_000)
        context.route(lambda url: not url.startswith(stack.url), lambda route: route.abort())
        with context.new_page() as page:
            page.goto("/v2/")
            page.locator("input[type=password]").fill(stack.password)
            page.get_by_role("button", name="Login").click()
            page.locator("input[type=password]").wait_for(state="detached")
        yield context
        browser.close()


@pytest.fixture
def page(signed_in):
    with signed_in.new_page() as page:
        yield page
