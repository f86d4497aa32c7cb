"""The `cgtop` command. Also `python -m cgtop.tui`, which is how torchrun starts a rank."""

import os
import sys

from . import signals


def main() -> None:
    signals.hold()  # until the command has its handlers, or is known to want none
    try:
        # A closed standard stream's number would go to the next file opened, such as the run's lock.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(spare, True)
        os.close(spare)

        from . import cli

        cli.main(prog_name="cgtop")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
