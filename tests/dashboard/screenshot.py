"""Retakes docs/dashboard.png from the demo's sample work."""

from pathlib import Path

from swb.bench.browser import chromium, sign_in_link
from swb.demo.sample import SampleWork
from swb.machine.scratch import Mesh

if __name__ == "__main__":
    with Mesh() as mesh, chromium() as browser:
        hosts = mesh.joined("alpha", "bravo", "charlie")
        SampleWork(*hosts, print).create()
        page = browser.new_page(viewport={"width": 1440, "height": 1010}, device_scale_factor=1.5)
        page.goto(sign_in_link(hosts[0]))
        page.get_by_role("img", name="running").nth(1).wait_for()
        page.wait_for_timeout(4000)  # Until the links' round trips have settled.
        page.reload()
        page.locator(".task").first.wait_for()
        page.wait_for_timeout(500)
        page.screenshot(path=Path(__file__).parents[2] / "docs" / "dashboard.png")
