"""What the text of the user's statements tells, where running them cannot."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator

from ...purity.places import Site, mentions, statement_at

_REPORTS = re.compile(
    r"p?print\w*|log|log_\w+|debug|info|warn|warning|error|write\w*|flush|save\w*|dump|add_\w+|set_postfix\w*"
    r"|set_description\w*|synchronize|sleep"
)
_DRAW = re.compile(r"(randint|randrange|integers|getrandbits|choice)\(")


def only_reports(site: Site, others: Iterable[Site] = ()) -> bool:
    """True for a statement that prints, logs or saves, and for an `if` that does nothing else.

    Keeping a value counts too, if none of the `others` lines does more with it than report it.
    """
    statement = statement_at(*site.place)
    return statement is not None and _reports(statement, others)


def _reports(statement: ast.stmt, others: Iterable[Site]) -> bool:
    if isinstance(statement, ast.If):
        return all(_reports(inner, others) for inner in statement.body + statement.orelse)
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement)):
        return False
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        target = statement.targets[0]
        return isinstance(target, (ast.Name, ast.Attribute)) and _is_unused(target, statement, others)
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    callee = statement.value.func
    if isinstance(callee, ast.Attribute) and callee.attr == "append":
        return _is_unused(callee.value, statement, others)
    return _REPORTS.fullmatch(ast.unparse(callee).rpartition(".")[2]) is not None


def _is_unused(target: ast.expr, statement: ast.stmt, others: Iterable[Site]) -> bool:
    uses = readers(others, ast.unparse(target))
    return bool(others) and all(statement_at(*site.place) is statement for site in uses)


def readers(sites: Iterable[Site], label: str) -> Iterator[Site]:
    """The lines that mention `label`, other than to report it."""
    return (site for site in mentions(sites, label) if not only_reports(site))


def only_counts(site: Site) -> bool:
    return isinstance(statement_at(*site.place), ast.AugAssign)


def awaits_one_draw(site: Site) -> bool:
    """True for `if randrange(1000) == 7:`, which no probe would be lucky enough to enter."""
    statement = statement_at(*site.place)
    if statement is None or _reports(statement, ()):
        return False
    header = statement.test if isinstance(statement, (ast.If, ast.While)) else statement
    return any(
        isinstance(node.ops[0], (ast.Eq, ast.NotEq, ast.In, ast.NotIn)) and _DRAW.search(ast.unparse(node))
        for node in ast.walk(header)
        if isinstance(node, ast.Compare)
    )


def waits_on_cuda_only(site: Site) -> Iterator[int]:
    """The lines that call `synchronize` under an `if` that asks for CUDA, which the CPU never enters."""
    statement = statement_at(*site.place)
    if not isinstance(statement, ast.If):
        return
    test = statement.test
    compares = [node for node in ast.walk(test) if isinstance(node, ast.Compare)]
    negated = any(isinstance(node, (ast.Not, ast.NotEq, ast.And)) for node in ast.walk(test))
    if negated or not re.search(r"is_cuda|cuda\.is_available|'cuda'", ast.unparse(test)) or len(compares) > 1:
        return
    for inner in statement.body:
        call = inner.value if isinstance(inner, ast.Expr) else None
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "synchronize":
            yield inner.lineno


def last_seeding(log: list[Site]) -> Site | None:
    pattern = re.compile(r"seed\w*\(|set_(rng_)?state\w*\(|Generator\(")
    return next((site for site in reversed(log) if pattern.search(linecache.getline(*site.place))), None)
