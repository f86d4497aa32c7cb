"""A config file's text, however an editor saved it."""

import math
import os
import re
import stat
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from .errors import ConfigError, did_you_mean
from .schema import Place

MAX_BYTES = 256 * 1024

# Likeliest first. Latin-1 reads any byte, so a comment in another code page does not cost the file.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_YAML_MARKS = re.compile(r"[:#]")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Text pasted from a web page has no-break spaces where YAML needs real ones.
_PASTED_SPACE = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+|\xa0+(?= *(?:#|$))")


def read_text(path: Path) -> str:
    place = Place(str(path))
    raw = _read_bytes(path, place)
    # The library judges a reading by how like prose it is, which a config need not be.
    readings = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    best = min(readings, key=_rank)
    text = str(best).rstrip("\x1a")  # DOS end-of-file mark
    if best.encoding == "latin_1":  # its control characters are that other code page's letters
        text = re.sub(r"[\x80-\x9f]", "\ufffd", text)
    text = re.sub(r"\r*\n|\r", "\n", text).lstrip("\ufeff")
    if "\x00" in text or len(_CONTROL.findall(text)) > len(text) / 20:
        raise ConfigError(place, "this is a binary file, not a YAML config.")
    if len(raw) > MAX_BYTES:
        raise ConfigError(place, f"the file is larger than {MAX_BYTES // 1024} KiB, the limit for a config.")
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise ConfigError(
            Place(place.file, line), f"YAML allows no control character {control[0]!a}. Remove it."
        )
    return _PASTED_SPACE.sub(lambda spaces: " " * len(spaces[0]), text)


def _rank(reading: CharsetMatch) -> tuple[bool, bool, int]:
    """Lowest for the likeliest encoding that gives something like YAML."""
    text = str(reading)
    return not _YAML_MARKS.search(text), "\x00" in text, _ENCODINGS.index(reading.encoding)


def _read_bytes(path: Path, place: Place) -> bytes:
    try:
        mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            inside = _configs_in(path)
            example = f", such as {path / inside[0]}" if inside else ""
            raise ConfigError(place, f"this is a folder. Give a YAML file{example}.")
        if not stat.S_ISREG(mode):
            raise ConfigError(place, "this is a pipe or a device. Save the config in a file.")
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 4)  # whole code units, in any encoding
    except FileNotFoundError:
        raise ConfigError(
            place, "no such file." + did_you_mean(path.name, _configs_in(path.parent))
        ) from None
    except OSError as error:
        raise ConfigError(place, f"cannot read the file: {error.strerror}.") from None


def _configs_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith((".yaml", ".yml")))
    except OSError:
        return []
