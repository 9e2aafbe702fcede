"""A real Chromium, and pages that are signed in to real daemons."""

import pytest

from swb.bench import browser as launcher


# One per module: while Playwright runs, its event loop would get in the way of other async tests.
@pytest.fixture(scope="module")
def browser():
    if not launcher.find_chromium():
        pytest.skip(launcher.NEEDS)
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    with launcher.chromium() as started:
        yield started


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def visit(browser):
    """Opens a host's page in a new profile. A script error or a CSP breach fails the test."""
    contexts, faults = [], []

    def visit(host, place="overview", *, sign_in=True, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept())
        if sign_in:
            page.goto(launcher.sign_in_link(host))
            page.get_by_text(f"Live on {host.name}").wait_for()
        page.goto(f"{host.url}/#/{place}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not faults
