"""Whether a call is made inside a loop, from the source of the frames that lead to it."""

import ast
import linecache
from functools import lru_cache
from types import FrameType

Place = tuple[str, int]  # a file and a line


def places(frame: FrameType | None) -> list[Place]:
    """From `frame` out to the top of the script."""
    found = []
    while frame is not None:
        found.append((frame.f_code.co_filename, frame.f_lineno))
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            break
        frame = frame.f_back
    return found


def is_in_a_loop(path: list[Place]) -> bool:
    return any(line in body for file, line in path for body in _loop_bodies(file))


@lru_cache(maxsize=64)
def _loop_bodies(file: str) -> list[range]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it is being edited
        return []
    loops = (each for each in ast.walk(tree) if isinstance(each, ast.For | ast.While))
    # A body on the line of its header cannot be told from the header.
    return [
        range(max(each.body[0].lineno, each.lineno + 1), (each.body[-1].end_lineno or 0) + 1)
        for each in loops
    ]
