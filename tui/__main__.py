"""`python -m cgtop.tui`, which is how torchrun starts a rank."""

from .cli import main

if __name__ == "__main__":
    main(prog_name="cgtop")
