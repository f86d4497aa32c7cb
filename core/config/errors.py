"""The error for anything wrong in a config."""

from .schema import Place


class ConfigError(Exception):
    """Reads as `file:line: cause`, is shown without a traceback, and means exit status 2."""

    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(f"{place}: {cause}" if place.file else cause)
        self.place = place
        self.cause = cause
