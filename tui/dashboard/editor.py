"""Opening the user's editor at a finding."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

from ...core.protocol.findings import Finding


class CannotEdit(Exception):
    """Says what to do instead."""


def editor_command(finding: Finding, host: str) -> list[str]:
    """`host` is where the run is, if that is not here."""
    if not finding.file:
        raise CannotEdit("This finding has no line to edit.")
    if host:
        raise CannotEdit(f"Edit {finding.place} on {host}, then press r here.")
    path = Path(finding.file).absolute()
    if not os.path.isfile(path):
        raise CannotEdit(f"{finding.file} is not a file on this machine.")
    instead = f"Edit {finding.place} in another window, then press r."
    try:
        editor = shlex.split(os.environ.get("EDITOR") or os.environ.get("VISUAL") or "")
    except ValueError as error:
        raise CannotEdit(f"$EDITOR is not a command ({error}). {instead}") from None
    if not editor:
        raise CannotEdit(f"$EDITOR is not set. {instead}")
    if not shutil.which(editor[0]):
        raise CannotEdit(f"$EDITOR is {editor[0]}, which was not found. {instead}")
    line = max(finding.line, 1)
    match Path(editor[0]).name:
        case "code" | "code-insiders" | "codium" | "cursor":
            return [*editor, "--goto", f"{path}:{line}"]
        case "subl" | "zed" | "hx" | "helix":
            return [*editor, f"{path}:{line}"]
        case "pycharm" | "charm" | "idea" | "kate":
            return [*editor, "--line", str(line), str(path)]
    return [*editor, f"+{line}", str(path)]


def run_editor(command: list[str], meanwhile: Callable[[], None]) -> str:
    """What went wrong, if anything. `meanwhile` keeps the run's events from piling up during a long edit."""
    # Ctrl-C is now the editor's. A handler, unlike SIG_IGN, is not inherited.
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        editor = subprocess.Popen(command)
        while True:
            try:
                status = editor.wait(0.25)
                return f"{command[0]} ended with status {status}." if status else ""
            except subprocess.TimeoutExpired:
                meanwhile()
    except OSError as error:
        return f"{command[0]} did not start: {error.strerror}."
    finally:
        signal.signal(signal.SIGINT, handler)
