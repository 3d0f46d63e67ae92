"""These run in headless Chromium, which must be on PATH. With SCREENSHOTS=FOLDER, they leave pictures there."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.browser import DESKTOP, PATIENCE

expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens an address as a new visitor, who can reach nothing but that server or file."""
    contexts = []

    def visit(url):
        contexts.append(context := browser.new_context(viewport=DESKTOP))
        context.set_default_timeout(PATIENCE)
        home = "/".join(url.split("/")[:3])
        context.route(lambda address: not address.startswith((home, "blob:")), lambda route: route.abort())
        page = context.new_page()
        page.goto(url)
        return page

    yield visit
    for context in contexts:
        context.close()
