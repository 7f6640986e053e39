"""A real daemon, and real Chromium before it."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.daemon import Daemon
from tests.support.scripted import MAIN

DATA = Path(__file__).parents[1] / "data"
PATIENCE_MS = 60_000
# Playwright's own flags turn Chromium's background requests off; this rules out any other.
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


# For a module and no longer: while Playwright runs, `asyncio.run` cannot.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not program:
        pytest.skip("chromium is not on PATH, nor named by CHROMIUM")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=[ONLY_LOOPBACK])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("daemon")
    with Daemon(folder, "--root", folder, "--root", DATA, module=MAIN) as started:
        yield started


@pytest.fixture
def page(browser, daemon):
    """Fails its test on a script's error, a breach of the policy, or a request to another host."""
    context = browser.new_context(base_url=daemon.url, reduced_motion="reduce", has_touch=True)
    context.set_default_timeout(PATIENCE_MS)
    page, faults, requests = context.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error.stack or error.message))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    context.close()
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []
    assert [url for url in requests if not url.startswith("http://127.0.0.1:")] == []
