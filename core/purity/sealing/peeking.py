"""Looks at an object's attributes without running any of its code."""

import weakref
from types import GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from torch import nn

from . import _torch

UNKNOWN: Any = object()
# These look an attribute up on another object, in C.
FORWARDERS: tuple[type, ...] = (super, MethodType, *weakref.ProxyTypes)


def members_of(protocol: type) -> set[str]:
    """`isinstance` looks for them on any object."""
    scopes = [vars(base) for base in protocol.__mro__ if base.__module__ not in ("builtins", "typing")]
    names = {name for scope in scopes for name in (*scope, *scope.get("__annotations__", ()))}
    return {name for name in names if not name.startswith("_")}


def class_member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return UNKNOWN


def peek(owner: Any, name: str) -> Any:
    """The attribute, if it can be had without running any code."""
    kind = type(owner)
    if issubclass(kind, type):
        member = class_member(owner, name)
        return UNKNOWN if hasattr(type(member), "__get__") else member
    if not kind.__dictoffset__ or type(class_member(kind, "__getattribute__")) is not type(object.__init__):
        return UNKNOWN
    member = class_member(kind, name)
    if member is not UNKNOWN and hasattr(type(member), "__get__"):
        return UNKNOWN
    members = instance_dict(owner) or {}
    if name in members or member is not UNKNOWN:
        return members.get(name, member)
    if issubclass(kind, nn.Module) and class_member(kind, "__getattr__") is nn.Module.__getattr__:
        for table in _torch.MODULE_TABLES:
            if type(held := members.get(table)) is dict and name in held:
                return held[name]
    return UNKNOWN


def instance_dict(owner: object) -> dict[str, Any] | None:
    descriptor = class_member(type(owner), "__dict__")
    if isinstance(descriptor, MemberDescriptorType | GetSetDescriptorType):
        return descriptor.__get__(owner)
    return None
