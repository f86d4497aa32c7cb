"""The installed command, a real run and a real terminal."""

import csv
import subprocess
import sys
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from terminal import CGTOP, Terminal

ROOT = Path(__file__).parents[2]


def test_the_linear_demo_is_steered_from_the_dashboard(device, tmp_path):
    config, graph = (
        ROOT / "demo_configs" / "linear.yaml",
        "GRAPH cpu tape sealed" if device == "cpu" else "GRAPH sealed",
    )
    try:
        with Terminal(CGTOP, str(config), f"device={device}", "--name", "steered") as terminal:
            terminal.expect(graph)
            terminal.expect("1 capture,")
            terminal.type("m")
            terminal.expect(r"EAGER  [\s\S]*\d×")
            terminal.type("m")
            terminal.expect(graph)
            terminal.expect("2 captures,")
            terminal.type("r")
            terminal.expect("3 captures,")
            print(terminal.text)
            terminal.type("qs")
            assert terminal.wait() == 0 and terminal.restored
    finally:
        subprocess.run([CGTOP, "ctl", "steered", "stop"], capture_output=True)

    exported = subprocess.check_output([CGTOP, "export", "steered", "--format", "csv"], text=True)
    rows = list(csv.DictReader(exported.splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(1, len(rows) + 1))
    modes = [mode for mode, _ in groupby(row["mode"] for row in rows)]
    assert modes[modes.index("graph") :][:3] == ["graph", "eager", "graph"]

    picture = tmp_path / "dashboard.svg"
    script = ROOT / "docs" / "screenshot.py"
    subprocess.run([sys.executable, script, "steered", "--press", "tab", "--output", picture], check=True)
    assert f"Stoppedafter{len(rows):,}steps" in "".join(ElementTree.parse(picture).getroot().itertext())
