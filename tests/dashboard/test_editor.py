import pytest
import scripted_run as runs

from cgtop.core.protocol.findings import Finding
from cgtop.tui.dashboard.editor import CannotEdit, editor_command


@pytest.fixture
def finding(tmp_path, monkeypatch):
    """Its file's name would be an option, or a command, if it were handled carelessly."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("vim", "code", "subl", "-a; $(b).py"):
        (tmp_path / name).touch(0o755)
    return runs.findings("-a; $(b).py")[1]


@pytest.mark.parametrize(
    ("editor", "expected"),
    [
        ("vim", ["vim", "+31", "{}"]),
        ("code --wait", ["code", "--wait", "--goto", "{}:31"]),
        ("subl", ["subl", "{}:31"]),
    ],
)
def test_each_editor_gets_the_line_its_own_way(finding, tmp_path, monkeypatch, editor, expected):
    monkeypatch.setenv("EDITOR", editor)
    assert editor_command(finding, "") == [part.format(tmp_path / "-a; $(b).py") for part in expected]


@pytest.mark.parametrize(
    ("editor", "host", "advice"),
    [
        ("", "", "is not set. Edit .*py:31 in another window, then press r"),
        ("emacs", "", "emacs, which was not found"),
        ("'vim", "", "is not a command"),
        ("vim", "gpu17", "py:31 on gpu17, then press r here"),
    ],
)
def test_advice_when_no_editor_can_open(finding, monkeypatch, editor, host, advice):
    monkeypatch.setenv("EDITOR", editor)
    with pytest.raises(CannotEdit, match=advice):
        editor_command(finding, host)


@pytest.mark.parametrize(("file", "advice"), [("", "no line to edit"), ("<string>", "not a file")])
def test_advice_when_there_is_no_file(file, advice):
    with pytest.raises(CannotEdit, match=advice):
        editor_command(Finding("error", "unsupported", "", file=file), "")
