"""The error for anything wrong in a config, and the phrases it is made of."""

from collections.abc import Iterable

from .schema import Place


class ConfigError(Exception):
    """Reads as `file:line: cause`, is shown without a traceback, and means exit status 2."""

    def __init__(self, place: Place, cause: str) -> None:
        super().__init__(f"{place}: {cause}" if place.file else cause)
        self.place = place
        self.cause = cause

    def __reduce__(self) -> tuple[type, tuple[Place, str]]:
        return type(self), (self.place, self.cause)


def quote(text: object) -> str:
    """The user's text in backticks: short, on one line and free of terminal escapes."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole[:200])
    return f"`{shown}{'...' if len(whole) > 200 else ''}`"


def listed(words: Iterable[object], last: str = "and") -> str:
    *others, final = map(quote, words)
    return f"{', '.join(others)} {last} {final}" if others else final


def closest(word: object, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches  # only errors pay for this import

    by_lower = {name.lower(): name for name in sorted(known, reverse=True)}
    matches = get_close_matches(str(word)[:200].lower(), by_lower, n=1, cutoff=0.7)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence to append, or nothing."""
    match = closest(word, known)
    return f" Did you mean {quote(match)}?" if match else ""
