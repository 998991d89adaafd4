"""Real Chromium, which talks to nothing but the test's own server."""

import contextlib
import shutil

import pytest

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.contextmanager
def chromium(**options):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the path")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=program, args=[*_QUIET, "--no-proxy-server"]
        )
        yield browser.new_page(**options)
        browser.close()
