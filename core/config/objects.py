"""Specs and Refs to live objects. This runs the user's code; every failure is a ConfigError."""

import re
from collections.abc import Mapping
from functools import partial
from types import MappingProxyType, ModuleType
from typing import Any

from .arguments import CheckedArguments
from .errors import ConfigError, did_you_mean, listed, quote
from .factories import Wanted
from .failures import user_failure
from .importing import import_object
from .scalars import read_scalar
from .schema import Ref, Spec


def resolve(spec: Spec | Ref) -> Any:
    """Import what `spec` names, without calling it."""
    return import_object(spec.ref if isinstance(spec, Ref) else spec.class_path, spec.folder, spec.place)


def build(spec: Spec | Ref, *args: Any, offer: Mapping[str, Any] = MappingProxyType({})) -> Any:
    """Resolve a Ref, or call a Spec with `args` and its own arguments.

    Each `offer` goes by keyword to any Spec, nested ones too, that has a free parameter of that name.
    """
    return _build(spec, args, offer, Wanted())


def _build(spec: Spec | Ref, args: tuple[Any, ...], offer: Mapping[str, Any], wanted: Wanted) -> Any:
    target = resolve(spec)
    if isinstance(spec, Ref):
        if not spec.gives_function or (callable(target) and not isinstance(target, type)):
            return target
        spec = Spec(spec.ref, folder=spec.folder, place=spec.place, gives_function=True)
    name = quote(spec.class_path)
    if not callable(target):
        raise ConfigError(spec.place, f"{name} cannot be called.{_not_callable_hint(spec, target)}")
    call = CheckedArguments(spec, target, (*args, *_build_nested(list(spec.args), offer, Wanted())))
    for key, value in spec.init_args.items():
        call.add(key, _build_argument(spec, key, value, offer, call.wanted(key)))
    for key, value in offer.items():
        call.offer(key, value)
    if wanted.is_factory(target, missing := call.missing()):
        return partial(target, *call.args, **call.kwargs)
    if missing:
        if spec.gives_function and not isinstance(target, type):
            return partial(target, *call.args, **call.kwargs) if call.args or call.kwargs else target
        raise ConfigError(spec.place, f"{name} needs {listed(missing)} in `init_args`.")
    try:
        return target(*call.args, **call.kwargs)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        suspect = call.suspect if isinstance(error, TypeError) else None
        raise suspect or _call_failure(spec, error) from error


def _build_argument(spec: Spec, key: str, value: Any, offer: Mapping[str, Any], wanted: Wanted) -> Any:
    for remark in spec.remarks:
        if remark.argument == key and remark.is_mapping and wanted.refuses_mappings:
            raise ConfigError(remark.place, remark.cause)
    if wanted.takes_names and isinstance(value, str) and re.fullmatch(r"[\w./-]+[.:]\w+", value):
        value = Ref(value, spec.folder, spec.arg_places.get(key, spec.place))
    return _build_nested(value, offer, wanted)


def _build_nested(value: Any, offer: Mapping[str, Any], wanted: Wanted) -> Any:
    if isinstance(value, Spec | Ref):
        return _build(value, (), offer, wanted)
    if isinstance(value, list):
        return [_build_nested(item, offer, wanted) for item in value]
    if isinstance(value, dict):
        return {key: _build_nested(item, offer, wanted) for key, item in value.items()}
    return value


def _not_callable_hint(spec: Spec, target: Any) -> str:
    if isinstance(target, ModuleType):
        classes = [name for name, value in vars(target).items() if isinstance(value, type)]
        last = spec.class_path.rpartition(".")[2]
        return " It is a module." + (did_you_mean(last, classes) or " Name a class or function in it.")
    return "" if spec.gives_function else f" To pass it as it is, write `{{ref: {spec.class_path}}}`."


def _call_failure(spec: Spec, error: BaseException) -> ConfigError:
    """Point at an argument's own line when the error names it or its value, and only it."""
    words = set(re.findall(r"-?\w+(?:\.\w+)*", str(error)))
    named = [key for key in spec.init_args if key in words]
    valued = [key for key, value in spec.init_args.items() if str(value) in words]
    named = named or [key for key in valued if str(spec.init_args[key]).startswith("-")] or valued
    place = spec.arg_places.get(named[0], spec.place) if len(named) == 1 else spec.place
    hint = "".join(f"\n  {each.place}: {each.cause}" for each in spec.remarks[:1])
    if isinstance(error, TypeError):
        for key, value in spec.init_args.items():
            if isinstance(value, str) and isinstance(read_scalar(value), int | float):
                hint = f" {quote(key)} is in quotes, so it was passed as text."
            elif isinstance(value, str) and value.startswith("torch."):
                hint = (
                    f" {quote(key)} was passed as text. For the object, write {quote(f'{{ref: {value}}}')}."
                )
    return user_failure(error, f"building {quote(spec.class_path)}", place, hint)
