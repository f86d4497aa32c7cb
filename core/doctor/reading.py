"""What the text of the user's statements tells, where running them cannot."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator

from .places import Site, statement_at

_REPORTS = re.compile(
    r"p?print\w*|log|log_\w+|debug|info|warn|warning|error|write\w*|flush|save\w*|dump|add_\w+|set_postfix\w*"
    r"|set_description\w*|synchronize|sleep"
)
_DRAW = re.compile(r"(randint|randrange|integers|getrandbits|choice)\(")


def only_reports(site: Site, others: Iterable[Site] = ()) -> bool:
    """True for a statement that prints, logs or saves, and for an `if` that does nothing else.

    Appending counts too, if none of the `others` lines mentions the list.
    """
    statement = statement_at(*site.place)
    return statement is not None and _reports(statement, others)


def _reports(statement: ast.stmt, others: Iterable[Site]) -> bool:
    if isinstance(statement, ast.If):
        return all(_reports(inner, others) for inner in statement.body + statement.orelse)
    if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
        return False
    if any(isinstance(node, ast.NamedExpr) for node in ast.walk(statement)):
        return False
    receiver, _, name = ast.unparse(statement.value.func).rpartition(".")
    if name == "append":
        own = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
        texts = [linecache.getline(*other.place) for other in others if other.line not in own]
        return bool(texts) and not any(receiver.rpartition(".")[2] in text for text in texts)
    return _REPORTS.fullmatch(name) is not None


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


def first_mention(sites: Iterable[Site], label: str) -> Site:
    """The first of the user's lines that names the end of a path such as `Model.block.rate`."""
    names = re.findall(r"[A-Za-z_]\w*", label)
    pattern = re.compile(rf"\b{names[-1]}\b" if names else "$^")
    return next((site for site in sites if pattern.search(linecache.getline(*site.place))), Site())
