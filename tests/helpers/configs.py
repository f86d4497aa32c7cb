"""Helpers for tests that write config files."""

import dataclasses
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from paths import ROOT

DEMOS = ROOT / "demo_configs"


def meaning(value):
    """A config as plain data, without the places and spellings that differ between equal files."""
    if dataclasses.is_dataclass(value):
        skipped = {"path", "folder", "place", "places", "arg_places", "arg_texts"}
        return {name: meaning(item) for name, item in vars(value).items() if name not in skipped}
    if isinstance(value, dict):
        return {key: meaning(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [meaning(item) for item in value]
    return value


@pytest.fixture(name="write")
def write_fixture(tmp_path, monkeypatch):
    """Writes a file of a user's project. Whatever is imported from it is forgotten afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    tops = set()

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")
        tops.update(Path(name).with_suffix("").parts)
        return path

    yield write
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in tops:
            del sys.modules[name]
