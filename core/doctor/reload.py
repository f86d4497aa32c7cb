"""Loads edited function bodies into the live objects."""

import ast
import gc
import linecache
import os
import tokenize
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

import torch

from ..purity.names import nested_in
from ..purity.subject import Subject
from ..purity.variables import Attribute, Entry, Variable

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_RESTART = "Restart the run to apply it."


@dataclass
class Reloaded:
    """`changed` names what now runs new code. `problems` are ready to print."""

    changed: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _before: list[tuple[Variable, Any]] = field(default_factory=list)
    _compiled: bool = False

    def undo(self) -> None:
        """Go back to the old code. The next reload tries the same edit again."""
        while self._before:
            variable, value = self._before.pop()
            variable.put(value)
        self._drop_compiled()

    def _put(self, variable: Variable, value: Any) -> None:
        self._before.append((variable, variable.get()))
        variable.put(value)

    def _drop_compiled(self) -> None:
        if self._compiled and self.changed:
            torch.compiler.reset()  # its guards do not notice every replaced body


class Reloader:
    """Make it before the user can edit: it takes the files as they are then for the code that runs."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._sources: dict[str, str] = {}
        self._take_stock()

    def reload(self) -> Reloaded:
        """If any file does not parse, none is loaded."""
        result = Reloaded(_compiled=self._take_stock())
        edits = []
        for file, old in self._sources.items():
            try:
                if (new := _read(file)) != old:
                    edits.append(_Edit(file, old, new, result))
            except SyntaxError as error:
                result.problems.append(f"{file}:{error.lineno or 1}: {error.msg}. The old code runs on.")
            except (OSError, ValueError) as error:
                result.problems.append(f"{file}: cannot be read ({error}). The old code runs on.")
        for edit in () if result.problems else edits:
            try:
                edit.apply()
            except Exception as error:
                result.undo()
                cause = f"{type(error).__name__}: {error}"
                return Reloaded(problems=[f"{edit.file}:{edit.line}: {cause}. The old code runs on."])
            result._put(Entry(self._sources, edit.file, ""), edit.new)
        result._drop_compiled()
        return result

    def _take_stock(self) -> bool:
        inventory = self._subject.inventory(glance=True)
        for file in sorted(inventory.files - self._sources.keys()):
            if os.path.isfile(file):
                self._sources[file] = _read(file)
                linecache.cache[file] = _cached(file, self._sources[file])
        return inventory.compiled


def _read(file: str) -> str:
    with tokenize.open(file) as source:
        return source.read()


def _cached(file: str, source: str) -> tuple[int, None, list[str], str]:
    """With no time stamp linecache keeps the entry, so findings show the code that runs."""
    return len(source), None, [f"{line}\n" for line in source.removesuffix("\n").split("\n")], file


class _Edit:
    def __init__(self, file: str, old: str, new: str, result: Reloaded) -> None:
        self.file, self.new, self.line = file, new, 1
        self._result = result
        self._trees = ast.parse(old, file), ast.parse(new, file)
        self._codes = [_codes(compile(tree, file, "exec", dont_inherit=True)) for tree in self._trees]
        self._live: list[FunctionType] = []
        self._globals: dict[str, Any] = {}

    def apply(self) -> None:
        self._live = [
            thing
            for thing in gc.get_objects()
            if type(thing) is FunctionType and thing.__code__.co_filename == self.file
        ]
        functions = self._live[:]
        for self._globals in {id(f.__globals__): f.__globals__ for f in functions}.values():
            self._live = [function for function in functions if function.__globals__ is self._globals]
            self._block(self._trees[0].body, self._trees[1].body, None)
        for function in functions:
            self._swap(function)
        self._result._put(Entry(linecache.cache, self.file, ""), _cached(self.file, self.new))

    def _say(self, line: int, problem: str) -> None:
        if (text := f"{self.file}:{line}: {problem} {_RESTART}") not in self._result.problems:
            self._result.problems.append(text)

    def _note(self, name: str) -> None:
        if name not in self._result.changed:
            self._result.changed.append(name)

    def _swap(self, function: FunctionType) -> None:
        code = function.__code__
        name = code.co_qualname
        olds, news = (codes.get(name, []) for codes in self._codes)
        # Lambdas, and a property's getter and setter, share a name.
        matches = [index for index, old in enumerate(olds) if old.co_firstlineno == code.co_firstlineno]
        matches = [index for index in matches if _body(olds[index]) == _body(code)] or matches
        if not matches and len(olds) != 1:
            return
        index = matches[0] if matches else 0
        same = [new for new in news if _body(new) == _body(olds[index])]
        if len(olds) != len(news) and not same:
            self._say(code.co_firstlineno, f"`{name}` was removed or renamed, and the old one stays.")
            return
        new = news[index] if len(olds) == len(news) else same[0]
        if new.co_freevars != code.co_freevars:
            self._say(new.co_firstlineno, f"`{name}` now uses other variables from around it, or `super()`.")
            return
        self._result._put(Attribute(function, "__code__", name), new)
        if _body(new) == _body(code) or _body(new) == _body(olds[index]):
            return
        if code.co_name not in ("__init__", "__post_init__"):
            self._note(name)
        elif _body(new, nested=False) != _body(code, nested=False):
            self._say(new.co_firstlineno, f"`{name}` has run already, so this edit has no effect.")

    def _block(self, old: list[ast.stmt], new: list[ast.stmt], owner: type | None) -> None:
        """Apply what changed outside function bodies, in the module or in the class `owner`."""
        unchanged = {ast.dump(statement) for statement in old}
        defined = {one.name: one for one in old if isinstance(one, Definition | ast.ClassDef)}
        namespace = self._globals if owner is None else vars(owner)
        for statement in new:
            self.line = statement.lineno
            if ast.dump(statement) in unchanged or _is_text(statement):
                continue
            before = defined.get(getattr(statement, "name", ""))
            if isinstance(statement, ast.ClassDef) and isinstance(before, ast.ClassDef):
                if _dump(statement.bases + statement.decorator_list) != _dump(
                    before.bases + before.decorator_list
                ):
                    self._say(self.line, f"the bases or decorators of `{before.name}` changed.")
                if isinstance(kind := namespace.get(before.name), type):
                    self._block(before.body, statement.body, kind)
            elif isinstance(statement, Definition) and isinstance(before, Definition):
                self._header(
                    statement, [one for one in old if getattr(one, "name", "") == before.name], owner
                )
            elif _can_run(statement, namespace, owner):
                self._run(statement, owner)
            else:
                self._say(self.line, "this statement ran when the file was loaded, and is not run again.")

    def _header(self, new: Definition, namesakes: list[Any], owner: type | None) -> None:
        alike = [old for old in namesakes if _dump(old.decorator_list) == _dump(new.decorator_list)]
        if not alike:
            self._say(new.lineno, f"the decorators of `{new.name}` changed.")
        elif _defaults(new) != _defaults(alike[0]):
            bare = ast.Lambda(_without_annotations(new.args), ast.Constant(None))
            expression = ast.fix_missing_locations(ast.Expression(bare))
            scope = {} if owner is None else dict(vars(owner))
            sample = eval(compile(expression, "<defaults>", "eval"), self._globals, scope)
            name = new.name if owner is None else f"{owner.__qualname__}.{new.name}"
            for function in (one for one in self._live if one.__code__.co_qualname == name):
                for attribute in ("__defaults__", "__kwdefaults__"):
                    self._result._put(Attribute(function, attribute, name), getattr(sample, attribute))
            if new.name == "__init__":
                self._say(new.lineno, f"`{name}` has run already, so this edit has no effect.")
            else:
                self._note(name)

    def _run(self, statement: ast.stmt, owner: type | None) -> None:
        made: dict[str, Any] = {}
        exec(compile(ast.Module([statement], []), self.file, "exec", dont_inherit=True), self._globals, made)
        for name in ("__annotations__", "__annotate__", "__conditional_annotations__"):  # the last two: 3.14
            made.pop(name, None)
        for name, value in made.items():
            if owner is None:
                self._result._put(Entry(self._globals, name, name), value)
                self._note(name)
                continue
            function = getattr(value, "fget", None) or getattr(value, "__func__", value)
            if isinstance(function, FunctionType) and isinstance(statement, Definition):
                function.__code__ = function.__code__.replace(co_qualname=f"{owner.__qualname__}.{name}")
            self._result._put(Attribute(owner, name, name), value)
            self._note(f"{owner.__qualname__}.{name}")


def _can_run(statement: ast.stmt, namespace: Any, owner: type | None) -> bool:
    """Imports, new names and changed constants. Anything else might build the model or load data again."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return True
    if isinstance(statement, Definition | ast.ClassDef):
        return owner is None or not any(getattr(node, "id", "") == "super" for node in ast.walk(statement))
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
        return False
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    if not all(isinstance(target, ast.Name) for target in targets):
        return False
    constant = not any(isinstance(node, ast.Call) for node in ast.walk(statement.value))
    return constant or not any(ast.unparse(target) in namespace for target in targets)


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _dump(nodes: list[Any]) -> list[str]:
    return [ast.dump(node) if node else "" for node in nodes]


def _defaults(definition: Definition) -> list[str]:
    return _dump([*definition.args.defaults, None, *definition.args.kw_defaults])


def _without_annotations(arguments: ast.arguments) -> ast.arguments:
    def bare(names: list[ast.arg]) -> list[ast.arg]:
        return [ast.arg(name.arg) for name in names]

    positional = bare(arguments.posonlyargs + arguments.args)
    keywords = bare(arguments.kwonlyargs)
    return ast.arguments([], positional, None, keywords, arguments.kw_defaults, None, arguments.defaults)


def _codes(module: CodeType) -> dict[str, list[CodeType]]:
    found = defaultdict(list)
    for code in nested_in(module):
        found[code.co_qualname].append(code)
    return found


def _body(code: CodeType, nested: bool = True) -> tuple[Any, ...]:
    """What the code does, wherever in the file it stands."""
    constants = [(nested and _body(c)) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, constants, code.co_names, code.co_varnames, code.co_argcount
