from run_helpers import shell

__all__ = ["shell"]
