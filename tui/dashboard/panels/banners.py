"""What must not be missed: how the run ended, a fallback, a broken link, a loss that stays NaN."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from rich.style import Style

from ....core.protocol.alerts import loss_names
from ...text import count, counted, gain, one_line, plain, seconds, shorten_paths, stall, tally
from ..drawing import ink
from ..drawing.ink import BOLD, CYAN, GREEN, RED, YELLOW, Line, line
from ..view import View

_STUCK = 50  # steps; a fresh loss scale halves its way down in fewer
_VERDICT_SECONDS = 12
_OVERFLOW_SECONDS, _OVERFLOW_STEPS = 30, 100  # it stays for this long, and while steps are being lost
_PHASES = {"forward": "in forward", "backward": "in backward", "gradient": "in its weights' gradient"}


@dataclass(frozen=True)
class Banner:
    style: Style
    title: str
    text: str
    keys: tuple[tuple[str, str], ...] = ()
    routine: bool = False  # nothing has gone wrong

    def draw(self, folder: str, width: int, most: int) -> list[Line]:
        """At most `most` rows of text, in a frame."""
        rows = ink.wrap(shorten_paths(plain(self.text[:2000]), folder).strip(), width - 4)
        if len(rows) > most:
            rows[most - 1 :] = [line(ink.clip(rows[most - 1], width - 6), " …")]
        foot = line(" ", ink.hints(self.keys, width - 6), " ") if self.keys else []
        return ink.box(rows, width, title=(self.title, self.style + BOLD), foot=foot, edge=self.style)


def banners(view: View) -> list[Banner]:
    """The most pressing first."""
    kinds = (_ending, _link, _stall, _verdict, _overflow, _edit, _no_gpu, _fallback, _stuck)
    found = [banner for kind in kinds for banner in kind(view)]
    return sorted(found, key=lambda each: each.routine) if any(_overflow(view)) else found


def _ending(view: View) -> Iterator[Banner]:
    state, status = view.state, view.state.status
    steps = counted(state.totals.step, "step")
    saved = f"Last checkpoint: step {count(state.checkpoint.step)}." if state.checkpoint else ""
    if status.status == "failed":
        keys = (("o", "traceback and output" if status.traceback else "output"),)
        text = f"{status.cause.strip() or 'The run gave no cause.'}\n{saved}"
        if state.memory and state.memory.exhausted:
            yield Banner(
                RED,
                f"Out of memory after {steps}",
                f"{state.memory.advice}\n{text}",
                (("u", "where it went"), *keys),
            )
            return
        yield Banner(RED, f"Failed after {steps}", text, keys)
    elif state.ended:
        text = f"{status.cause} {saved or 'cgtop wrote no checkpoint.'}"
        yield Banner(CYAN, f"{status.status.capitalize()} after {steps}", text, routine=True)
    elif view.over:
        text = view.link.detail or "The run's journal ends without a last word."
        yield Banner(RED, f"Lost after {steps}", f"{text}\n{saved}")


def _link(view: View) -> Iterator[Banner]:
    link = view.link
    if link.state in ("stale", "reconnecting") and not view.over:
        title = "No word from the run" if link.state == "stale" else "Reconnecting"
        age = seconds(max(int(view.clock() - view.heard), 1))
        yield Banner(YELLOW, title, f"What you see is {age} old. {link.detail}")


def _stall(view: View) -> Iterator[Banner]:
    if (stalled := view.state.stalled) and not view.over:
        yield Banner(RED, f"Stalled after step {count(stalled.step)}", stall(stalled))


def _overflow(view: View) -> Iterator[Banner]:
    state, totals = view.state, view.state.totals
    if (event := state.overflow) is None or not any(each.code == "overflow" for each in state.findings):
        return
    losing = not all(np.isfinite(totals.latest[name]) for name in loss_names(tuple(totals.latest)))
    # A loss scale that has recovered skips a step now and then, but is then far above where it fell to.
    losing |= totals.step - totals.last_skip < _OVERFLOW_STEPS and totals.latest.get("loss_scale", 1) <= 1
    if losing or totals.step - event.step < _OVERFLOW_STEPS or view.now - event.time < _OVERFLOW_SECONDS:
        where = f"{one_line(event.module)}, {_PHASES[event.phase]}" if event.module else ""
        what = {"overflow": "Overflow", "batch": "A bad batch", "weights": "Bad weights"}[event.cause]
        keys = [("d", "source and fix"), ("t", "layers")]
        if event.file and not view.over:
            keys += [("e", "edit"), ("r", "reload edits")]
        title = (
            f"{what} in {where}"
            if where and event.cause == "overflow"
            else f"{what} at step {count(event.since or event.step)}"
        )
        yield Banner(RED, title, f"{event.message} {event.fix}", tuple(keys))


def _no_gpu(view: View) -> Iterator[Banner]:
    if view.state.gpu_unusable and not view.over:
        yield Banner(YELLOW, "Training on the CPU: the GPU cannot be used", view.state.gpu_unusable)


def _verdict(view: View) -> Iterator[Banner]:
    verified, graph = view.state.verified, view.state.graph
    if verified is None:
        return
    fresh = view.verified_at is not None and view.clock() - view.verified_at < _VERDICT_SECONDS
    still_replayed = view.ran == "graph" and graph is not None and graph.time <= verified.time
    if not verified.compared:
        if fresh:
            yield Banner(YELLOW, "Nothing was compared", verified.message)
    elif verified.same and fresh:
        yield Banner(GREEN, f"Verified at step {count(verified.step)}", verified.message)
    elif not verified.same and (fresh or still_replayed):
        yield Banner(RED, f"Verify failed at step {count(verified.step)}", verified.message)


def _edit(view: View) -> Iterator[Banner]:
    if (timed := view.edit_timed) and not view.over and view.now - timed.time < _VERDICT_SECONDS:
        slower = timed.after > 1.05 * timed.before
        yield Banner(YELLOW if slower else GREEN, "Your edit", gain(timed), routine=True)


def _fallback(view: View) -> Iterator[Banner]:
    state = view.state
    errors = any(finding.severity == "error" for finding in state.findings)
    keys = [("d", counts), ("e", "edit")] if (counts := tally(state.findings)) else []
    if not view.over:
        keys.append(("r", "reload edits and recapture"))
    if state.mode.wanted == "graph" and state.mode.fallback:
        title = "Not captured: trained eagerly" if view.over else "Not captured: training eagerly"
        yield Banner(YELLOW, title, state.mode.fallback, tuple(keys))
    elif errors and view.ran == "graph":
        text = "The doctor found errors, so the results may differ from eager mode's."
        yield Banner(RED, "Replaying in spite of errors", text, tuple(keys))


def _stuck(view: View) -> Iterator[Banner]:
    if any(_overflow(view)):
        return
    series, latest = view.state.history.series(), view.state.totals.latest
    records = series.records

    def steps_since(healthy: np.ndarray) -> int:
        after = np.flatnonzero(healthy)
        return int(records["count"][after[-1] + 1 if len(after) else 0 :].sum())

    if "loss" in series.names and not np.isfinite(latest.get("loss", 0)):
        steps = steps_since(records["finite"][:, series.names.index("loss")] > 0)
        if steps >= _STUCK:
            text = (
                f"No finite loss in the last {counted(steps, 'step')}. Check the data and the learning rate."
            )
            yield Banner(RED, f"The loss is {latest['loss']}", text)
            return
    if "skipped" in series.names and latest.get("skipped"):
        steps = steps_since(records["low"][:, series.names.index("skipped")] == 0)
        if steps >= _STUCK:
            text = f"The last {counted(steps, 'step')} overflowed and were skipped. Try precision: bf16."
            yield Banner(RED, "The weights are not changing", text)
