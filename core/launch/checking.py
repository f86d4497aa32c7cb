"""`cgtop check`: a few real steps, the doctor's findings, then a verification. Nothing is saved."""

from dataclasses import replace

from ..config.errors import ConfigError
from ..config.schema import Checkpoint, Config
from ..control.background import Background
from ..control.devices import working_on
from ..engine.engine import EventQueue
from ..follow.graphed_step import GraphedStep
from ..protocol.codes import finding
from ..protocol.commands import Command
from ..protocol.events import Status, StatusChanged, StepMode, Verified
from ..protocol.findings import Finding
from ..protocol.state import RunState
from ..stepping.failure import TrainingError
from ..stepping.route import Why
from .assembly import begin
from .forecast_step import ForecastStep, LightningForecastStep
from .from_config import assembled, is_lightning

MOST_ROUNDS = 300  # enough for a loss scale to fall from its ceiling to its floor


def check(config: Config) -> tuple[list[Finding], Verified | None]:
    """Raises ConfigError, or TrainingError if the step itself fails."""
    graph = replace(config.graph, unroll=1, force=True)
    unsaved = Checkpoint(best=config.checkpoint.best)
    config = replace(config, mode="graph", steps=None, epochs=None, graph=graph, checkpoint=unsaved)
    sink = EventQueue()

    def job() -> Status:
        control = driver.new_control(wants_graph=True)
        control.layers.turn_off()
        device, model = begin(config, control)
        control.step_class = LightningForecastStep if is_lightning(model) else ForecastStep
        with working_on(device):
            if is_lightning(model):
                from .lightning.fit import diagnose

                diagnose(config, model, device, control)
                return "finished"
            with assembled(config, model, device, control) as loop:
                for _ in range(MOST_ROUNDS):
                    if not loop.round() or _settled(loop.step):
                        break
                for _ in range(2 * (not loop.step.fallback)):  # one may fall on an epoch's end
                    driver.send(Command("verify"))
                    loop.round()
                loop.close()
        return "finished"

    driver = Background(job, sink)
    driver.start().join()
    state = RunState()
    while not sink.events.empty():
        state.apply(sink.events.get())
    _raise_failure(state.status, config)
    findings = list(state.findings)
    if state.verified is not None and state.verified.compared and not state.verified.same:
        findings.insert(0, finding("replay-differs", state.verified.message))
    return findings, state.verified


def _settled(step: GraphedStep) -> bool:
    return step.mode == StepMode.GRAPH or step.route.why is Why.FINDING


def _raise_failure(status: StatusChanged, config: Config) -> None:
    if status.bad_config:
        raise ConfigError(replace(config.place(""), file=""), status.cause)
    if status.status == "failed":
        raise TrainingError(status.cause)
