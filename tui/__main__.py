"""The `cgtop` command. Also `python -m cgtop.tui`, which is how torchrun starts a rank."""

import sys


def main() -> None:
    try:
        from . import cli

        cli.main(prog_name="cgtop")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
