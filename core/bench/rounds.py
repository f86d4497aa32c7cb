"""Prepare the rows, compare their losses, then time them in turns."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from ..config.schema import Checkpoint, Config
from .process import WorkerProcess
from .results import BenchReport, CannotRun, Result, loss_difference, loss_tolerance
from .rows import DEFAULT_ROWS, ROWS
from .viewer import Viewer

Progress = Callable[[float, str], None]  # the share that is done, and what is under way

_FEWEST_ROUNDS = 5
_LONGEST_TURN = 0.8
_SHORTEST_TURN = 0.1
_PROFILER_PATIENCE = 60.0
_SETTLING = 0.4  # the share of a turn that is not timed, while queues fill and clocks rise


def run_bench(
    config: Config,
    rows: Sequence[str] = DEFAULT_ROWS,
    seconds: float = 20.0,
    viewer_command: Sequence[str] | None = None,
    progress: Progress = lambda done, doing: None,
) -> BenchReport:
    """`seconds` is for timing alone. `viewer_command` shows the run folder that is appended to it."""
    wanted = {*rows, *(["cgtop-unwatched"] if viewer_command and "cgtop" in rows else [])}
    results = {name: Result(name, row.label) for name, row in ROWS.items() if name in wanted}
    report = BenchReport(str(config.path), config.precision, results, dashboard=bool(viewer_command))
    config = _only_the_step(config, report.notes)
    with (
        tempfile.TemporaryDirectory(prefix="cgtop-bench-", ignore_cleanup_errors=True) as home,
        ExitStack() as stack,
    ):
        schedule = _Schedule(report, Path(home), progress)
        stack.callback(schedule.close)
        schedule.open(config)
        schedule.prepare(viewer_command)
        compare_losses(report)
        schedule.time(seconds)
        schedule.add_totals()
        schedule.count_kernels()
    return report


def _only_the_step(config: Config, notes: list[str]) -> Config:
    """The same training, on one device, with nothing between steps."""
    if config.parallel or config.devices > 1:
        notes.append("Every row runs on one device, without `parallel`.")
    scheduler = config.scheduler
    if scheduler and (scheduler.interval == "epoch" or scheduler.source.class_path.endswith("Plateau")):
        scheduler = None
    never = Checkpoint(every=2**62)
    return replace(config, validate=None, checkpoint=never, parallel=None, devices=1, scheduler=scheduler)


def compare_losses(report: BenchReport) -> None:
    prepared = {name: r.prepared for name, r in report.results.items() if r.prepared}
    if not prepared:
        return
    report.reference = min(
        prepared, key=lambda name: (name not in ("eager", "cgtop-eager"), ROWS[name].compiled)
    )
    reference = ROWS[report.reference]
    draws_random = any(each.draws_random for each in prepared.values())
    for name, own in prepared.items():
        if ROWS[name].worker != reference.worker:
            result = report.results[name]
            other_masks = draws_random and (ROWS[name].compiled or reference.compiled)
            result.loss_difference = loss_difference(own.losses, prepared[reference.name].losses, other_masks)
            result.losses_agree = result.loss_difference <= loss_tolerance(report.precision)


class _Schedule:
    def __init__(self, report: BenchReport, home: Path, progress: Progress) -> None:
        self._report, self._home, self._progress = report, home, progress
        self._environment = os.environ | {"CGTOP_HOME": str(home)}
        self._workers: dict[str, WorkerProcess] = {}
        self._viewers: dict[str, Viewer] = {}

    def open(self, config: Config) -> None:
        """All workers import torch and reach the device at once; nothing of that is measured."""
        self._progress(0.0, "starting")
        for name in dict.fromkeys(ROWS[row].worker for row in self._report.results):
            if config.device == "cpu" and ROWS[name].needs_cuda:
                self._drop(name, "needs a CUDA device")
            else:
                self._workers[name] = WorkerProcess(self._home / f"{name}.log", self._environment)
                self._workers[name].ask("open", name, config)
        for name, worker in list(self._workers.items()):
            with self._or_drop(name):
                self._report.card = worker.answer()

    def prepare(self, viewer_command: Sequence[str] | None) -> None:
        """One at a time, since the compiler and the engine tune themselves by the clock."""
        workers = list(self._workers.items())
        for index, (name, worker) in enumerate(workers):
            row = ROWS[name]
            doing = "compiling" if row.compiled else "warming up"
            self._progress(0.1 + 0.4 * index / len(workers), f"{doing}: {row.label}")
            with self._or_drop(name):
                worker.ask("prepare")
                prepared = worker.answer()
                for result in self._results_of(name):
                    result.prepared = prepared
                if viewer_command and row.engine and name != "cgtop-unwatched":
                    self._viewers[name] = Viewer([*viewer_command, prepared.folder], self._environment)
                    self._viewers[name].check()

    def time(self, seconds: float) -> None:
        rows = [name for name, result in self._report.results.items() if result.prepared]
        if not rows:
            return
        rounds = max(_FEWEST_ROUNDS, round(seconds / len(rows) / _LONGEST_TURN))
        turn = max(_SHORTEST_TURN, seconds / len(rows) / rounds)
        for number in range(rounds):
            # Back and forth, so that a drift in clocks or load favours no row.
            for index, row in enumerate(rows[:: -1 if number % 2 else 1]):
                if (name := ROWS[row].worker) not in self._workers:
                    continue
                done = (number + index / len(rows)) / rounds
                self._progress(0.5 + 0.45 * done, f"round {number + 1} of {rounds}: {ROWS[row].label}")
                with self._or_drop(name):
                    self._workers[name].ask("time", row, turn * _SETTLING, turn * (1 - _SETTLING))
                    self._report.results[row].samples.append(self._workers[name].answer())
                    if name in self._viewers:
                        self._viewers[name].check()

    def add_totals(self) -> None:
        for name, worker in list(self._workers.items()):
            with self._or_drop(name):
                worker.ask("totals")
                totals = worker.answer()
                for result in self._results_of(name):
                    result.totals = totals

    def count_kernels(self) -> None:
        """Last, because launches stay slower once a profiler has run. Some machines allow none."""
        self._progress(0.95, "counting kernels")
        for name, worker in self._workers.items():
            worker.ask("kernels", [result.name for result in self._results_of(name)])
        deadline = time.monotonic() + _PROFILER_PATIENCE
        for name, worker in self._workers.items():
            try:
                for row, kernels in worker.answer(deadline).items():
                    self._report.results[row].kernels = kernels
            except CannotRun as problem:
                self._report.notes.append(f"{ROWS[name].label}: no kernel count: {problem}")
        self._progress(1.0, "done")

    def close(self) -> None:
        for name in list(self._workers):
            self._close(name)

    def _results_of(self, worker: str) -> list[Result]:
        return [result for row, result in self._report.results.items() if ROWS[row].worker == worker]

    @contextmanager
    def _or_drop(self, worker: str) -> Iterator[None]:
        try:
            yield
        except CannotRun as problem:
            self._drop(worker, str(problem))

    def _drop(self, worker: str, problem: str) -> None:
        self._close(worker)
        for result in self._results_of(worker):
            result.problem, result.samples, result.prepared = problem, [], None

    def _close(self, worker: str) -> None:
        for each in (self._viewers.pop(worker, None), self._workers.pop(worker, None)):
            if each:
                each.close()
