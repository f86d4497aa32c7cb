"""Whose code a frame is, and where in the user's code something happened."""

import ast
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from types import FrameType
from typing import Any, Literal, TypeVar

from torch import Tensor

from ..protocol.codes import finding
from ..protocol.findings import Finding, StackFrame
from ._torch import without_function_modes

T = TypeVar("T")
Author = Literal["user", "cgtop", "library"]

_CORE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
_DEMOS = (f"{_CORE}/workloads/", f"{os.path.dirname(_CORE)}/demo_configs/")
_OWN = (f"{_CORE}/", f"{os.path.dirname(_CORE)}/tui/")
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + "/"
_TORCH = os.path.dirname(sys.modules["torch"].__file__ or "") + "/"
_CONTEXT_LINES = 8
_MOST_TENSORS = 24


@cache
def author_of_file(file: str) -> Author:
    if file.startswith("<"):
        return "user" if file.startswith(("<stdin", "<ipython", "<python-input")) else "library"
    path = os.path.realpath(file)
    if path.startswith(_DEMOS):
        return "user"
    if path.startswith(_OWN):
        return "cgtop"
    installed = "/site-packages/" in path or "/dist-packages/" in path or "/torchinductor_" in path
    return "library" if installed or path.startswith(_STANDARD_LIBRARY) or file.startswith(_TORCH) else "user"


def author_of_module(module: object) -> Author:
    file = vars(module).get("__file__")
    if isinstance(file, str):
        return author_of_file(file)
    return "user" if vars(module).get("__name__") == "__main__" else "library"


@lru_cache(maxsize=4096)
def author_of_class(kind: type) -> Author:
    module = sys.modules.get(getattr(kind, "__module__", ""))
    if module is not None:
        return author_of_module(module)
    # A file can be loaded without an entry in sys.modules.
    codes = (getattr(member, "__code__", None) for member in vars(kind).values())
    return "user" if any(code and author_of_file(code.co_filename) == "user" for code in codes) else "library"


def is_user(frame: FrameType) -> bool:
    return author_of_file(frame.f_code.co_filename) == "user"


@dataclass(frozen=True)
class Site:
    """A line of the user's code, and what a finding shows about it."""

    file: str = ""
    line: int = 0
    module: str = ""
    stack: tuple[StackFrame, ...] = ()
    tensors: tuple[tuple[str, str], ...] = ()

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def finding(self, code: str, message: str, *, fix: str = "", op: str = "") -> Finding:
        start = max(1, self.line - _CONTEXT_LINES)
        source = "".join(linecache.getlines(self.file)[start - 1 : self.line + _CONTEXT_LINES])
        return finding(
            code,
            message,
            fix=fix,
            file=self.file,
            line=self.line,
            op=op,
            module=self.module,
            stack=self.stack,
            tensors=self.tensors,
            source=source,
            source_start=start if source else 0,
        )


def fenced(call: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """`frames_inside` looks no further out than this call."""
    return call(*args, **kwargs)


def frames_inside(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame.f_code is not fenced.__code__:
        yield frame
        frame = frame.f_back


@cache
def is_plumbing(file: str) -> bool:
    """Code that only passes calls on, and that no finding should name."""
    inside_torch = ("_", "overrides", "utils/_", "autograd/", "nn/modules/module.py")
    if file.startswith(_TORCH):
        return file.removeprefix(_TORCH).startswith(inside_torch)
    author = author_of_file(file)
    return author == "cgtop" or (
        author == "library" and (file.startswith("<") or file.endswith("/contextlib.py"))
    )


def blamed(frames: Iterable[FrameType]) -> FrameType | None:
    """The user's innermost frame. A stock model has none: then a library's has to do, and torch's last."""
    best = None
    for frame in frames:
        file = frame.f_code.co_filename
        if author_of_file(file) == "user":
            return frame
        better = best is None or (best.f_code.co_filename.startswith(_TORCH) and not file.startswith(_TORCH))
        if better and not is_plumbing(file):
            best = frame
    return best


def site_of(lines: list[tuple[FrameType, int]], paths: Mapping[int, str]) -> Site:
    """`lines` are frames with their line numbers, innermost first. `paths` names modules by their id."""
    frame = blamed(frame for frame, _ in lines)
    if frame is None:
        return Site()
    stack = tuple(
        StackFrame(code.co_filename, line, code.co_name, linecache.getline(code.co_filename, line).strip())
        for one, line in reversed(lines)
        if (is_user(one) or one is frame) and (code := one.f_code)
    )
    selves = (one.f_locals.get("self") for one, _ in lines if one.f_code.co_varnames[:1] == ("self",))
    module = next((paths[id(owner)] for owner in selves if id(owner) in paths), "")
    with without_function_modes():
        tensors = tuple(
            (name, shape_of(value)) for name, value in frame.f_locals.items() if isinstance(value, Tensor)
        )
    line = next(line for one, line in lines if one is frame)
    return Site(frame.f_code.co_filename, line, module, stack, tensors[:_MOST_TENSORS])


def shape_of(tensor: Tensor) -> str:
    shape = "[nested]" if tensor.is_nested else list(tensor.shape)
    return f"{str(tensor.dtype).removeprefix('torch.')}{shape}"


def statement_at(file: str, line: int) -> ast.stmt | None:
    """The innermost statement that covers the line."""
    return _statements("".join(linecache.getlines(file))).get(line)


@lru_cache(maxsize=32)
def _statements(source: str) -> dict[int, ast.stmt]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    found: dict[int, ast.stmt] = {}
    for node in ast.walk(tree):  # breadth first, so inner statements come later
        if isinstance(node, ast.stmt):
            found.update(dict.fromkeys(range(node.lineno, (node.end_lineno or node.lineno) + 1), node))
    return found


def mentions(sites: Iterable[Site], label: str) -> Iterator[Site]:
    """The lines that name the end of a path such as `Model.block.rate`."""
    names = re.findall(r"[A-Za-z_]\w*", label)
    pattern = re.compile(rf"\b{names[-1]}\b" if names else "")
    return (site for site in sites if pattern.search(linecache.getline(*site.place)))
