import warnings

import pytest


@pytest.fixture(autouse=True)
def quiet_lightning():
    warnings.filterwarnings(
        "ignore", ".*(many workers|LeafSpec|GPU available|resuming from|ambiguous|have no `val_dataloader`)"
    )
