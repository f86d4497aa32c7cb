"""A config file's text, however an editor saved it."""

import codecs
import os
import re
import stat
from pathlib import Path

from .errors import ConfigError, did_you_mean
from .schema import Place

MAX_BYTES = 256 * 1024

# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Text pasted from a web page has no-break spaces where YAML needs real ones.
_PASTED_SPACE = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \xa0]+|\xa0+(?= *(?:#|$))")


def read_text(path: Path) -> str:
    place = Place(str(path))
    raw = _read_bytes(path, place)
    try:
        text = _decode(raw).rstrip("\x1a")  # DOS end-of-file mark
    except UnicodeDecodeError:
        text = "\x00"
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


def _decode(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding, "replace" if len(raw) > MAX_BYTES else "strict")
    # Without a mark, the ASCII that starts a config shows UTF-16 by its zero bytes.
    if re.match(rb"(?:[\t-~]\0){2}", raw):
        return raw.decode("utf-16-le")
    if re.match(rb"(?:\0[\t-~]){2}", raw):
        return raw.decode("utf-16-be")
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")
