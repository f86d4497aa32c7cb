"""The ways of running a step that are timed side by side."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    label: str
    worker: str  # rows that name the same worker share its process, model and graph
    engine: bool = False
    compiled: bool = False
    needs_cuda: bool = False


ROWS = {
    row.name: row
    for row in (
        Row("eager", "PyTorch eager", "eager"),
        Row("compile", "torch.compile", "compile", compiled=True),
        Row("reduce-overhead", "reduce-overhead", "reduce-overhead", compiled=True, needs_cuda=True),
        Row("graph", "hand-written graph", "graph", needs_cuda=True),
        Row("bare", "its bare replay", "graph", needs_cuda=True),
        Row("cgtop", "cgtop", "cgtop", engine=True),
        Row(
            "cgtop-compile",
            "cgtop with compile",
            "cgtop-compile",
            engine=True,
            compiled=True,
            needs_cuda=True,
        ),
        Row("cgtop-eager", "cgtop in eager mode", "cgtop-eager", engine=True),
        Row("cgtop-unwatched", "cgtop, no viewer", "cgtop-unwatched", engine=True),
    )
}
DEFAULT_ROWS = tuple(name for name in ROWS if name not in ("cgtop-eager", "cgtop-unwatched"))
