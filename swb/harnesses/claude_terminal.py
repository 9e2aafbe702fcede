"""Starting Claude Code in a terminal, and moving one of its conversations."""

import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from swb.harnesses.claude_records import find_transcript
from swb.harnesses.install.obstacles import setting
from swb.harnesses.shared.interactive import Command, Import, Interactive, Site, files_in

_TRANSCRIPT = "transcript.jsonl"
_FOLDER = "folder"  # It holds subagents' transcripts, and the results of tools that were long.
_MODE = re.compile(rb'"permissionMode":"(\w+)"')


class ClaudeTerminal(Interactive):
    dialogs = {
        "Yes, I trust this ": "whether to trust the folder",
        "Choose the text style": "its first-run questions",
        "Select login method": "for a login",
        "Detected a custom API key": "whether to use an API key",
        "New MCP server found": "whether to use the project's MCP server",
        "new MCP servers found": "whether to use the project's MCP servers",
        "running in Bypass Permissions mode": "whether to bypass permissions",
        "nter to confirm": "a question",
    }
    login_check = ("auth", "status")
    permission_files = (".claude/settings.json", ".claude/settings.local.json", ".mcp.json")
    joins_at_launch = takes_prompt = moves = moves_mid_turn = True

    def __init__(self, managed_settings: Path) -> None:
        self._managed_settings = managed_settings

    def export(self, site: Site, session_id: str, scratch: Path) -> dict[str, Path]:
        if not (transcript := find_transcript(site.settings, session_id)):
            return {}
        files = files_in(transcript.with_suffix(""), "**/*")
        return {_TRANSCRIPT: transcript} | {f"{_FOLDER}/{name}": files[name] for name in files}

    def resume(self, conversation: Import) -> Command:
        # `--fork-session` would leave the folder behind, so swb gives it the new id itself.
        new_id, settings = str(uuid.uuid4()), conversation.site.settings
        project = settings / "projects" / re.sub("[^A-Za-z0-9]", "-", str(conversation.cwd))
        folder, transcript = project / new_id, project / f"{new_id}.jsonl"
        project.mkdir(parents=True, exist_ok=True)
        conversation.undo.callback(shutil.rmtree, project, ignore_errors=True)
        if (conversation.files / _FOLDER).is_dir():
            shutil.copytree(conversation.files / _FOLDER, folder)
        was_planning = False
        with transcript.open("xb") as file:
            for row in _rows(conversation, folder):
                if mode := _MODE.search(row):
                    was_planning = mode[1] == b"plan"
                file.write(row)
        # Without the flags it would keep the old host's mode, and the old system prompt's paths.
        mode_flag = ["--permission-mode", "plan" if was_planning else self._own_mode(settings)]
        return Command(["--resume", new_id, *mode_flag, "--system-prompt-snapshot", "off"])

    def _own_mode(self, settings: Path) -> str:
        files = (self._managed_settings, settings / "settings.json")
        modes = (setting(file, "permissions", "defaultMode") for file in files)
        return next((mode for mode in modes if isinstance(mode, str)), "default")


def _rows(conversation: Import, folder: Path) -> Iterator[bytes]:
    """The transcript with its new id and folder. What the model wrote is signed, so that stays."""
    old_id = conversation.session_id.encode()
    old_folder = re.compile(rb'(?<![^\s"])/[^\s"]*/' + re.escape(old_id) + rb"(?=/tool-results/)")
    new_folder = bytes(folder).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    with (conversation.files / _TRANSCRIPT).open("rb") as rows:
        for row in rows:
            if b"/tool-results/" in row and b'"role":"assistant"' not in row:
                row = old_folder.sub(lambda _: new_folder, row)
            if row.endswith(b"\n"):  # The last may be half written.
                yield row.replace(
                    b'"sessionId":"%s"' % old_id, b'"sessionId":"%s"' % folder.name.encode()
                )
