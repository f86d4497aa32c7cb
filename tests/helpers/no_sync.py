from contextlib import contextmanager

import torch


@contextmanager
def no_sync():
    """Any synchronizing CUDA call inside raises, in whichever thread."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
