"""Runs `cgtop` once for each JSON argument, in a group of its own, and prints each exit status.

The runs are forks, so torch is imported once.
"""

import json
import os
import sys

if __name__ == "__main__":
    import torch._dynamo  # noqa: F401

    import cgtop.core.launch.from_config  # noqa: F401
    from cgtop.tui.__main__ import main

    for environ, arguments in map(json.loads, sys.argv[1:]):
        if (child := os.fork()) == 0:
            os.setsid()
            os.dup2(2, 1)
            os.environ.update(environ)
            sys.argv[1:] = arguments
            main()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
