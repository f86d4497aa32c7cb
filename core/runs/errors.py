"""The error for a run that cannot be found, made, read or reached."""


class RunError(Exception):
    """Names the cause and the way out, and is shown without a traceback."""


class BadRequest(RunError):
    """The request itself is wrong: exit status 2."""
