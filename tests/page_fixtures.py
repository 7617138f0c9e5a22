"""A Playwright page that fails its test on any console message."""

import pytest
from playwright.sync_api import expect

expect.set_options(timeout=30_000)


@pytest.fixture
def console():
    """The console messages. A test that expects a message must remove it from this list."""
    messages = []
    yield messages
    assert messages == []


@pytest.fixture
def page(browser, console):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.on("console", lambda message: console.append(message.text))
        context.on("weberror", lambda error: console.append(error.error.stack))
        yield context.new_page()
