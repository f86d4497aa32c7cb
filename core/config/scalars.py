"""What an unquoted YAML word means: YAML 1.2, plus the spellings that PyYAML and Python users expect."""

import re

Scalar = None | bool | int | float | str

_WORDS: dict[str, Scalar] = {
    spelling: value
    for words, value in (("true yes on", True), ("false no off", False), ("null ~", None))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}
_WORDS |= {"": None, "None": None}  # but `none` is text, as in `reduction: none`

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_BASED = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_LONGEST_NUMBER = 100


def read_scalar(text: str) -> Scalar:
    if text in _WORDS:
        return _WORDS[text]
    number = text.replace("\N{MINUS SIGN}", "-")
    if len(number) > _LONGEST_NUMBER:
        return text
    if _INTEGER.fullmatch(number):
        return int(number)
    if _BASED.fullmatch(number):
        return int(number, 0)
    if _FLOAT.fullmatch(number):
        return float(number)
    if _NOT_FINITE.fullmatch(number):
        return float(number.replace(".", ""))
    return text


def number_hint(text: str) -> str:
    """A sentence to append when `text` is a number in a spelling that YAML lacks."""
    if re.fullmatch(r"[-+]?\d[\d.]*(?:[,' \xa0\u202f][\d.]+)+", text):
        return " Write a point for decimals and `_` between thousands: 0.5, 10_000."
    if re.fullmatch(r"[\d.]+ ?(?:[kKmM%]|(?:\*\*|[*^/]) ?-?[\d.]+)", text):
        return " YAML has no units or arithmetic: write the number out."
    return ""
