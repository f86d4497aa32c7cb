import pytest
from torch.distributions import Distribution


@pytest.fixture(autouse=True)
def distributions_validate():
    """The first torch.compile in a process turns this off for good."""
    Distribution.set_default_validate_args(True)
