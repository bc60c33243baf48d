"""A real browser with no network, for the tests of pages."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import need


@contextmanager
def browser_page():
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(browser, "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
