"""Where tests find the repository, their helpers, and the scripts that they run as processes."""

from pathlib import Path

HELPERS = Path(__file__).parent
SCRIPTS = HELPERS / "scripts"
TESTS = HELPERS.parent
ROOT = TESTS.parent
