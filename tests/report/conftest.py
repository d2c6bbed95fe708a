import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support import HANG_TIMEOUT

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")
BROWSER_PATH = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER_PATH and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER_PATH, timeout=1000 * HANG_TIMEOUT)


@pytest.fixture
def open_page(browser):
    """Open a file. Fails the test on a console message, an error, a dialog or an external request."""
    unexpected_events = []
    contexts = []

    def open_file(file, width=1366, **options):
        context = browser.new_context(viewport={"width": width, "height": 800}, **options)
        contexts.append(context)
        page = context.new_page()
        page.set_default_timeout(1000 * HANG_TIMEOUT)
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: unexpected_events.append(event))

        def check_request(request):
            if not request.url.startswith(("data:", file.parent.as_uri())):
                unexpected_events.append(request)

        page.on("request", check_request)
        page.goto(file.as_uri())
        return page

    yield open_file
    for context in contexts:
        context.close()
    assert not unexpected_events
