"""An exception from the user's code, as a ConfigError at the user's own line."""

import sysconfig
import traceback
from pathlib import Path

from .errors import ConfigError
from .schema import Place

_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
_EXTRAS = {"torchao": "'cgtop[float8]'", "tensorboard": "'cgtop[tensorboard]'"}
_WELL_KNOWN = ("datasets", "timm", "torchaudio", "torchvision", "transformers")


def install_hint(module: str | None) -> str:
    """A sentence to append. A module's name need not be its package's, so none is guessed."""
    if module in _EXTRAS or module in _WELL_KNOWN:
        return f" Install it: pip install {_EXTRAS.get(module, module)}"
    return " Install it, or put it beside the config."


def user_failure(error: BaseException, doing: str, place: Place, hint: str = "") -> ConfigError:
    """`place` is the config's line, which leads when no line of the user's Python is involved."""
    if isinstance(error, SystemExit):
        cause = f"the code exits (status {error.code})."
        hint = hint or ' Put script code under `if __name__ == "__main__":`.'
    else:
        text = str(error.msg if isinstance(error, SyntaxError) else error).strip()
        cause = f"{type(error).__name__}: {text}" if text else type(error).__name__
        cause += "" if cause.endswith((".", "?", "!")) else "."
    if isinstance(error, ModuleNotFoundError):
        hint = install_hint(error.name)
    if found := _user_line(error):
        line, code = found
        shown = f"\n    {code.strip()}" if code else ""
        return ConfigError(line, f"{cause}{shown}\n  While {doing} ({place}).{hint}")
    return ConfigError(place, f"{doing} failed: {cause}{hint}")


def _user_line(error: BaseException) -> tuple[Place, str | None] | None:
    if isinstance(error, SyntaxError) and error.filename and _is_users(error.filename):
        return Place(error.filename, error.lineno or 0), error.text
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if _is_users(frame.filename):
            return Place(frame.filename, frame.lineno or 0), frame.line
    return None


def _is_users(file: str) -> bool:
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return path.is_file() and not installed and not any(map(path.is_relative_to, _LIBRARIES))
