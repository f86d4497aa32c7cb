"""Hydra's and OmegaConf's spellings, which mean nothing here and would reach the user's code as they are."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from .document import YamlNode
from .errors import quote
from .keys import SPEC_KEYS
from .schema import Remark, Spec

_INTERPOLATION = re.compile(r"\$\{[^{}]+\}")


def interpolation_hint(text: str) -> str:
    """A sentence to append, or nothing."""
    if found := _INTERPOLATION.search(text):
        return (
            f" cgtop does not fill in {quote(found[0])}: write the value, share it with a YAML anchor, or "
            "give it as an override."
        )
    return ""


def remarks_on(node: YamlNode, name: str, argument: str) -> Iterator[Remark]:
    """For the value of one argument. A Spec inside it has its own."""
    value = node.value
    if isinstance(value, str) and (hint := interpolation_hint(value)):
        yield Remark(node.place, f"`{name}` is passed on as the text {quote(value)}.{hint}", argument)
    elif value == "???":
        cause = f"`{name}` is passed on as the text `???`, Hydra's mark for a missing value. Give it one."
        yield Remark(node.place, cause, argument)
    elif isinstance(value, dict) and "_target_" in value:
        cause = (
            f"`_target_` is Hydra's, so `{name}` is a plain mapping here. To build the object, write "
            "`class_path`, with its arguments under `init_args` and no `_partial_`."
        )
        yield Remark(value["_target_"].place, cause, argument, is_mapping=True)
    elif isinstance(value, list) or (isinstance(value, dict) and not value.keys() & SPEC_KEYS):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from remarks_on(child, f"{name}.{key}", argument)


def all_remarks(value: Any) -> Iterator[Remark]:
    """Of a Config, or any part of one."""
    if isinstance(value, Spec):
        yield from value.remarks
        value = [value.args, value.init_args]
    elif is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from all_remarks(each)
