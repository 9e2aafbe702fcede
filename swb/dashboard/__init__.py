"""The dashboard's page: static files with no build step. docs/dashboard.md has a map of them."""

import os
import sys
import webbrowser
from pathlib import Path

FOLDER = Path(__file__).parent


def open_on_desktop(url: str) -> None:
    """Open a sign-in link in the browser, if a person is at a terminal on this machine's screen."""
    # With no screen, `webbrowser` would spend the link on a text browser that can't run the page.
    if sys.platform == "darwin":
        has_screen = "SSH_CONNECTION" not in os.environ
    else:
        has_screen = any(os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY"))
    if sys.stdout.isatty() and (has_screen or os.environ.get("BROWSER")):
        webbrowser.open(url)
