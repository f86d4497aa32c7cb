"""The rules of the source's layout that import-linter cannot hold."""

import ast
import re
import sys
from collections import Counter, defaultdict

from paths import ROOT

SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for package in ("core", "tui")
    for path in (ROOT / package).rglob("*.py")
}
MOST_FILES = 22
PRIVATE = re.compile(r"_(C|[A-Z]?[a-z]\w*)")
# The standard library's, which are stable in spite of their underscore.
STANDARD = sys.stdlib_module_names | {
    "_abc_impl", "_exit", "_fields", "_getframe", "_lru_cache_wrapper", "_make", "_remove", "_replace",
    "_sha2", "_sha512",  # each is a module in only some versions of Python
}  # fmt: skip
# Three suffixes, Hydra's key, and an attribute of cgtop's own.
NOT_NAMES = {"_like", "_ns", "_v2", "_target_", "_cgtop_real"}


def test_one_name_means_one_class():
    homes = defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path))
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_no_folder_is_crowded():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > MOST_FILES} == {}


def foreign_private_names(tree):
    """Private attributes, imports and names in strings, that the module does not define itself."""
    own, used = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                own.add(name)
            case ast.Attribute(value=ast.Name(id="self" | "cls")):
                own.add(node.attr)
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                pass
            case ast.Attribute():
                used.add(node.attr)
            case ast.Import() | ast.ImportFrom(level=0):
                for name in (getattr(node, "module", ""), *(alias.name for alias in node.names)):
                    used.update(name.split("."))
            case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
                used.update(text.split("."))
    return set(filter(PRIVATE.fullmatch, used)) - own - STANDARD - NOT_NAMES


def test_private_names_of_libraries_stay_in_underscore_modules():
    sample = "import torch._C\nfrom torch import _ops\nx._values()\nname == '_to_copy'\nself._own = x._own"
    assert foreign_private_names(ast.parse(sample)) == {"_C", "_ops", "_values", "_to_copy"}
    found = {str(path): foreign_private_names(tree) for path, tree in SOURCES.items()}
    confined = {str(path) for path in SOURCES if PRIVATE.fullmatch(path.stem)}
    assert {path: names for path, names in found.items() if names and path not in confined} == {}
