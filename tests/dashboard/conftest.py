import time

import pytest


@pytest.fixture(autouse=True)
def same_screen_everywhere():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        patch.setenv("CGTOP_ASCII", "0")
        for name in ("NO_COLOR", "EDITOR", "VISUAL"):
            patch.delenv(name, raising=False)
        time.tzset()
        yield
    time.tzset()
