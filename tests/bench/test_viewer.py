import os
import sys

import pytest

from cgtop.core.bench.results import CannotRun
from cgtop.core.bench.viewer import Viewer
from cgtop.core.protocol.events import StatusChanged
from cgtop.core.runs.serving.host import RunHost

ATTACH = [sys.executable, "-m", "cgtop.tui", "attach"]


def test_the_viewer_is_a_dashboard_that_shows_the_run():
    host = RunHost.create("timed")
    host.publish(StatusChanged("paused"))
    viewer = Viewer([*ATTACH, str(host.folder)], os.environ)
    try:
        viewer.check()
    finally:
        viewer.close()
        host.close()


def test_a_viewer_that_ends_is_noticed():
    viewer = Viewer([*ATTACH, "no-such-run"], os.environ)
    with pytest.raises(CannotRun, match="there is no run"):
        viewer.check()
    viewer.close()
