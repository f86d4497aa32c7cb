"""Numbers and events as short, safe text, for the dashboard and for plain output alike."""

import math
import re
from collections.abc import Iterable

from ..core.protocol import events as ev
from ..core.protocol.findings import Finding
from ..core.protocol.memory import PARTS

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;:]*m")
# C0 and C1 controls but for newline, line separators, overrides of text direction and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

HANDLED = "handled for you"
EFFECTS = {"splits": "splits the graph", "python": "keeps Python running", "eager": "forces eager"}


def plain(text: str) -> str:
    """Text that cannot act on a terminal: colour codes go, other controls are spelled out, newlines stay."""
    text = _COLOUR_CODE.sub("", text).replace("\r\n", "\n").expandtabs(4)
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """`plain`, for a name or a table cell."""
    return plain(text).replace("\n", " ")


def shorten_paths(text: str, folder: str) -> str:
    """Paths under `folder` lose its name."""
    return re.sub(rf"(?<!\S){re.escape(folder)}/", "", text) if folder.strip("/") else text


def count(value: float) -> str:
    """412,300"""
    return f"{value:,.0f}"


def counted(value: int, noun: str) -> str:
    """1 capture, 2 captures"""
    return f"{value:,} {noun}{'' if value == 1 else 's'}"


def number(value: float, digits: int = 4) -> str:
    """0.01042, 1.6e-5, 65536, nan"""
    if not math.isfinite(value):
        return str(value)
    if 10 ** (digits - 1) <= abs(value) < 1e6:
        return f"{value:.0f}"
    if value == 0 or 1e-3 <= abs(value) < 1e6:
        return f"{value:.{digits}g}"
    mantissa, exponent = f"{value:.{max(digits - 2, 0)}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def share_done(step: int, total: int) -> str:
    """0.3%, 42%; 100% only at the end, and never more"""
    return f"{step * 1000 // total / 10:g}%" if step * 10 < total else f"{min(step * 100 // total, 100)}%"


def seconds(value: float) -> str:
    """34 µs, 1.24 ms, 2.5 s, 1m28s, 3h05m, 2d04h"""
    if not math.isfinite(value):
        return "?"
    for limit, scale, unit in ((0.9995e-3, 1e6, "µs"), (0.9995, 1e3, "ms"), (59.95, 1, "s")):
        if value < limit:
            return f"{round(value * scale, 2):.3g} {unit}"
    minutes, rest = divmod(round(value), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def size(value: float) -> str:
    """512 B, 2 MB, 1.4 GB, in powers of 1024 as nvidia-smi and htop count them."""
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5:
            return f"{round(value, 1):.3g} {unit}"
        value /= 1024
    return f"{round(value, 1):,g} TB"


def is_handled(finding: Finding) -> bool:
    """Whether it only tells of something that cgtop does by itself, and so asks nothing of the user."""
    return finding.code == "cured"


def cost(finding: Finding) -> str:
    """splits the graph, 34 µs a step"""
    effect = EFFECTS[finding.effect] if finding.effect else ""
    return effect if finding.seconds is None else f"{effect}, {seconds(finding.seconds)} a step"


def verdict(finding: Finding) -> str:
    """error [host-read]; splits the graph, 34 µs a step [host-read]"""
    return HANDLED if is_handled(finding) else f"{cost(finding) or finding.severity} [{finding.code}]"


def finding_lines(finding: Finding, advice: bool) -> str:
    place = f"{finding.place}: " if finding.place else ""
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    fix = f"\n  {finding.fix}" if advice and finding.effect and finding.fix.strip() else ""
    return f"{place}{verdict(finding)}{rank}: {finding.message}{fix}"


def gain(timed: ev.EditTimed) -> str:
    """1.2 ms a step (followed) before, 300 µs (sealed) now: 4.0× as fast"""
    ratio = timed.before / timed.after if timed.after > 0 else 1
    change = f"{ratio:.1f}× as fast" if ratio > 1 else f"{1 / max(ratio, 1e-9):.1f}× as slow"
    return (
        f"{seconds(timed.before)} a step ({timed.way_before}) before, {seconds(timed.after)} "
        f"({timed.way_after}) now: {'about the same' if 0.95 < ratio < 1.05 else change}"
    )


def with_way(mode: str, way: str) -> str:
    """graph followed; eager"""
    return f"{mode} {way}" if way in ("sealed", "followed") else mode


def tally(findings: tuple[Finding, ...]) -> str:
    """2 errors, 1 note; 3 speed tips"""
    told = (each for each in findings if not is_handled(each))
    kinds = [
        "speed tip" if each.effect else "overflow" if each.code == "overflow" else each.severity
        for each in told
    ]
    return ", ".join(
        counted(kinds.count(kind), kind)
        for kind in ("error", "overflow", "speed tip", "note")
        if kind in kinds
    )


def describe(event: ev.Event, on_tape: bool = False, advice: bool = False) -> str | None:
    """What a log says of an event, or None if it is not worth a line. A cause or findings take several."""
    text = _describe(event, on_tape, advice)
    return None if text is None else plain(text)


def _describe(event: ev.Event, on_tape: bool, advice: bool) -> str | None:
    match event:
        case ev.Started():
            source = f" from {event.source}" if event.source else ""
            return f"{event.name} started on {event.host}{source} (pid {event.pid})"
        case ev.Setup():
            return _setup(event)
        case ev.GpuUnusable():
            return f"warning: training on the CPU, since the GPU cannot be used. {event.cause}"
        case ev.Stalled(over=True):
            return f"replays finish again, after {seconds(event.seconds)}"
        case ev.Stalled():
            return f"warning: stalled after step {count(event.step)}. {stall(event)}"
        case ev.StatusChanged():
            return f"{event.status}: {event.cause}" if event.cause else event.status
        case ev.ModeChanged():
            if event.fallback:
                return f"running eagerly after step {count(event.step)}: {event.fallback}"
            tape = " (cpu tape)" if on_tape and event.wanted == "graph" else ""
            return f"{event.wanted} mode{tape} from step {count(event.step + 1)}"
        case ev.Rewound():
            return (
                f"resumed after step {count(event.step)}" if event.step else "no checkpoint: starting afresh"
            )
        case ev.Captured():
            graph, node = ("a cpu tape", "op") if on_tape else ("a graph", "node")
            what = f"{event.unroll} steps a launch" if event.unroll > 1 else graph
            return (
                f"captured {what} after step {count(event.step)}: {counted(event.nodes, node)} a step, "
                f"{size(event.memory)}, in {seconds(event.seconds)}"
            )
        case ev.Findings():
            new = [each for each in event.new if each.code != "overflow"]  # that has an event of its own
            return "\n".join(finding_lines(finding, advice) for finding in new) or None
        case ev.Overflow():
            place = f"{event.file}:{event.line}: " if event.file else ""
            return f"overflow: {place}{event.message}" + (f"\n  {event.fix}" if advice and event.fix else "")
        case ev.MemorySplit(exhausted=True):
            return f"out of memory: {memory_in_use(event)}\n  {event.advice}"
        case ev.EditTimed():
            return f"the edit: {gain(event)}"
        case ev.Verified(compared=False):
            return event.message
        case ev.Verified():
            verdict = "verified" if event.same else "verify failed"
            return f"{verdict} at step {count(event.step)}: {event.message}"
        case ev.Profiled():
            idle = "" if event.idle is None else f", GPU idle {event.idle:.0%}"
            mode = "cpu tape" if on_tape and event.mode == "graph" else event.mode
            trace = f"; trace in {event.trace}" if event.trace else ""
            return (
                f"profiled {counted(event.steps, f'{mode} step')}: {seconds(event.seconds)} and "
                f"{count(event.kernels_per_step)} {'ops' if on_tape else 'kernels'} a step{idle}{trace}"
            )
        case ev.Validated():
            metrics = ", ".join(f"{name} {number(value)}" for name, value in event.metrics.items())
            return f"validation at step {count(event.step)}: {metrics}"
        case ev.Checkpointed():
            return f"checkpoint at step {count(event.step)}: {event.path}"
        case ev.Message():
            return event.text if event.level == "info" else f"{event.level}: {event.text}"
        case ev.Output():
            return event.text
    return None


def warnings_in(log: Iterable[ev.Event]) -> list[str]:
    """All that cgtop itself has warned of."""
    warned = (
        each
        for each in log
        if isinstance(each, ev.GpuUnusable) or (isinstance(each, ev.Message) and each.level != "info")
    )
    return list(filter(None, map(describe, warned)))


def memory_in_use(split: ev.MemorySplit) -> str:
    """79 GB of 80 GB are in use: weights 26 GB, optimizer state 52 GB"""
    parts = sorted(split.parts.items(), key=lambda each: -each[1])
    listed = ", ".join(f"{PARTS.get(name, name)} {size(value)}" for name, value in parts if value)
    return f"{size(split.used)} of {size(split.total)} are in use: {listed}."


def stall(stalled: ev.Stalled) -> str:
    end = f" The run fails after {seconds(stalled.timeout)}." if stalled.timeout else ""
    return f"No replay has finished for over {seconds(int(stalled.seconds) or stalled.seconds)}.{end}"


def _setup(setup: ev.Setup) -> str:
    parts = [f"training on {setup.device_name} ({setup.device})", setup.precision]
    if setup.on_tape:
        parts.append("graphs are a cpu tape")
    if setup.parameters:
        parts.append(counted(setup.parameters, "parameter"))
    if setup.ranks > 1:
        parts.append(counted(setup.ranks, "rank"))
    return ", ".join(part for part in parts if part)
