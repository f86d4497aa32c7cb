"""Import what a dotted name or `file.py:Name` points at."""

import hashlib
import importlib
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ._processes import call_in_spawned
from .errors import ConfigError, did_you_mean, quote
from .failures import install_hint, user_failure
from .schema import Place

# What people write in Python after `from torch import nn`, and the like.
_SHORT_NAMES = {"nn": "torch.nn", "optim": "torch.optim", "F": "torch.nn.functional", "np": "numpy"}
_USUAL_MODULES = ("torch.nn", "torch.optim", "torch.optim.lr_scheduler", "cgtop.core.workloads")


def import_object(path: str, folder: Path, place: Place) -> Any:
    file, _, names = path.rpartition(":")
    try:
        if file.endswith(".py"):
            module = _import_file(_find_file(file, folder, place), folder)
            return _descend(module, quote(file), names.split("."), place)
        first, *rest = path.replace(":", ".").split(".")
        found = _descend(_import_top(first, rest, folder, place), quote(first), rest, place)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise user_failure(error, f"importing {quote(path)}", place) from error
    return found


def _find_file(name: str, folder: Path, place: Place) -> Path:
    given = Path(os.path.expanduser(name.replace("\\", "/")))
    for file in (folder / given, given):
        if file.is_file():
            return Path(os.path.abspath(file))
    beside = folder / given
    hint = did_you_mean(given.name, (file.name for file in beside.parent.glob("*.py")))
    raise ConfigError(place, f"there is no file {quote(given.name)} in {beside.parent}.{hint}")


def _search_first(folder: Path) -> None:
    """Put `folder` where Python puts a script's own, so that the user's modules win over installed ones."""
    entry = os.path.abspath(folder)
    if sys.path[:1] != [entry]:
        sys.path[:] = [entry, *(other for other in sys.path if other != entry)]
    importlib.invalidate_caches()


def _import_file(file: Path, folder: Path) -> ModuleType:
    root, parts = file.parent, [file.stem]
    while (root / "__init__.py").is_file() and root != root.parent:
        root, parts = root.parent, [root.name, *parts]
    private_name = f"{file.stem.replace('.', '_')}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    if private_name in sys.modules:
        return sys.modules[private_name]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    _search_first(folder)
    _search_first(root)
    # Under its natural name, a sibling's `import model` gets this same module.
    if _is_free_for(root, parts):
        return importlib.import_module(".".join(parts))
    spec = importlib.util.spec_from_file_location(private_name, file)
    assert spec is not None and spec.loader is not None  # true of any .py file
    module = sys.modules[private_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[private_name]
        raise
    call_in_spawned(_make_importable, private_name, file)
    return module


class _FileFinder:
    def __init__(self, name: str, file: Path) -> None:
        self._name, self._file = name, file

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._file) if name == self._name else None


def _make_importable(name: str, file: Path) -> None:
    """A loader worker that was not forked imports its dataset's module by name."""
    sys.meta_path.insert(0, _FileFinder(name, file))


def _is_free_for(root: Path, parts: list[str]) -> bool:
    """Whether importing the dotted `parts` leads under `root`, and not to another module of that name."""
    if any("." in part for part in parts):
        return False
    wanted = root / parts[0] / "__init__.py" if parts[1:] else root / f"{parts[0]}.py"
    try:
        spec = importlib.util.find_spec(parts[0])
    except ValueError:  # loaded, and with no spec
        return False
    return spec is not None and spec.origin == str(wanted)


def _import_top(name: str, rest: list[str], folder: Path, place: Place) -> ModuleType:
    for root in (folder, Path.cwd()):
        if name not in sys.modules and PathFinder.find_spec(name, [str(root)]):
            _search_first(root)
            break
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
    homes = [module for module in _USUAL_MODULES if hasattr(sys.modules.get(module), name)]
    if name in _SHORT_NAMES or homes:
        full = [_SHORT_NAMES[name]] if name in _SHORT_NAMES else [homes[0], name]
        hint = f" Did you mean {quote('.'.join(full + rest))}?"
    elif not rest:
        hint = f" Give the whole path, such as {quote('file.py:' + name)}."
    else:
        nearby = [module.name for module in pkgutil.iter_modules([str(folder)])]
        known = {*nearby, "torch", "torchvision", "transformers", "cgtop"}
        hint = "" if name in known else did_you_mean(name, known)
    raise ConfigError(place, f"there is no module {quote(name)}.{hint or install_hint(name)}")


def _descend(found: Any, owner: str, names: list[str], place: Place) -> Any:
    for name in names:
        package = getattr(found, "__path__", None) if isinstance(found, ModuleType) else None
        if hasattr(found, name):
            found = getattr(found, name)
        elif package is not None and importlib.util.find_spec(f"{found.__name__}.{name}"):
            found = importlib.import_module(f"{found.__name__}.{name}")
        else:
            known = [*dir(found), *(module.name for module in pkgutil.iter_modules(package or []))]
            raise ConfigError(place, f"{owner} has no {quote(name)}.{_suggest(name, known, found)}")
        owner = quote(found.__name__ if isinstance(found, ModuleType) else name)
    return found


def _suggest(name: str, known: list[str], owner: Any) -> str:
    public = [other for other in known if not other.startswith("_")]
    home = getattr(owner, "__name__", None)
    modules = {other for other in public if isinstance(sys.modules.get(f"{home}.{other}"), ModuleType)}
    # `sgd` is a module of torch.optim, and `SGD` the class that was meant.
    classes = {other.lower() for other in public if other not in modules}
    public = [other for other in public if other not in modules or other not in classes]
    own = (
        [other for other in public if getattr(vars(owner).get(other), "__module__", "") == home]
        if home
        else []
    )
    return did_you_mean(name, public) or (f" It defines {', '.join(map(quote, own[:8]))}." if own else "")
