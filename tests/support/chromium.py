"""Real Chromium. A script error, a broken security policy or a request to anywhere else fails the test."""

import contextlib

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import programs

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    path = programs.find("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def visit(browser):
    """`visit(url, color_scheme="dark")` gives a page. Its `requests` are the (method, URL) of all that it asked for."""
    problems = []
    with contextlib.ExitStack() as stack:

        def open_page(url, **options):
            context = stack.enter_context(browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | options))
            page = context.new_page()
            page.requests = []

            def note(request):
                page.requests.append((request.method, request.url))
                if request.method != "GET" or not request.url.startswith(url.partition("#")[0]):
                    problems.append(f"asked for {request.method} {request.url}")

            page.on("request", note)
            page.on("pageerror", lambda error: problems.append(error.stack))
            page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
            page.goto(url)
            return page

        yield open_page
    assert problems == []
