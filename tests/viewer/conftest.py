"""A real browser, and the viewer's server in a thread."""

import os
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from attnhead_ext.cli._source import open_source
from attnhead_ext.viewer import ViewerState, new_server


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Any error in the page fails the test."""
    page, errors = browser.new_page(viewport={"width": 1280, "height": 650}), []
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    yield page
    page.close()
    assert not errors


@pytest.fixture
def serve():
    """From a model's folder and what it reads, to the page's address."""
    servers = []

    def start(folder, text=None, image=None, target=None, generate=0):
        heads, reader, document = open_source(
            str(folder), "cpu", "view", text, None, image, target, generate
        )
        session = ViewerState(reader, document, reader.tokenizer and heads.scan())
        server, address = new_server(session, 0)
        threading.Thread(target=server.run, daemon=True).start()
        servers.append(server)
        return address

    yield start
    for server in servers:
        server.task_dispatcher.shutdown()
        server.trigger.pull_trigger(server.close)
