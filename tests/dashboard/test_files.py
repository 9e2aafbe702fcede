"""Attachments on the page, in real Chromium."""

from pathlib import Path
from urllib.parse import quote

from tests.features.attachments.conftest import upload

PAGE = b"<script>document.title='hit'</script>"


def test_attachments_are_listed_and_downloaded(visit, expect, solo):
    artifacts = [upload(solo, quote("<b>a b.html"), PAGE)]
    sent = solo.call("send", from_="operator", to="operator", body="Hi", artifacts=artifacts)
    task = solo.call("task_create", me="operator", title="Look", artifacts=artifacts)
    for place in (f"tasks?task={task['task_id']}", f"mail?thread={sent['thread_id']}"):
        page = visit(solo, place)
        button = page.get_by_role("button", name="<b>a b.html 37 bytes")
        with page.expect_download() as download:
            button.click()
        assert Path(download.value.path()).read_bytes() == PAGE
        assert download.value.suggested_filename.endswith("a b.html")
        expect(page.get_by_text("swb:file/")).to_have_count(0)
    solo.call("redact", me="operator", id=f"{sent['msg_id']}/<b>a b.html")
    expect(button).to_have_count(0)
