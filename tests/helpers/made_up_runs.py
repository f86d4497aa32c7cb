"""Run folders with known settings and validations, written by the real host and no training."""

from run_helpers import steps

from cgtop.core.protocol import events as ev
from cgtop.core.runs.serving.host import RunHost
from cgtop.core.runs.serving.recorder import Recorder


def begin(name, config=None, losses=(), wall=0.001, source="sweep.yaml", accuracies=None):
    """Ten steps before each validation. With no config, the run records nothing of itself."""
    host = RunHost.create(name, source)
    if config is not None:
        Recorder(host, ["cgtop", source], source, config).finish()
    host.publish(ev.Setup("cuda:0", "H100", "cuda", "bf16", 100))
    host.publish(ev.StatusChanged("running"))
    for index, loss in enumerate(losses):
        host.publish(steps(10 * index + 1, 10 * index + 10))
        accuracy = {"accuracy": accuracies[index]} if accuracies else {}
        host.publish(ev.Validated(10 * index + 10, {"loss": loss} | accuracy))
    host.publish(ev.Timing(10, "graph", wall))
    host.flush()
    return host


def finished(name, config=None, losses=(), **options):
    host = begin(name, config, losses, **options)
    host.publish(ev.StatusChanged("finished"))
    host.close()
    return host.folder


def config(lr=0.1, **others):
    return {"model": {"class_path": "nets.MLP"}, "optimizer": {"init_args": {"lr": lr}}, "seed": 0} | others


def sweep():
    """The best run is neither the one that ends lowest nor the fastest."""
    finished("m", config(0.1), [0.9, 0.5, 0.4], wall=0.001)
    finished("m-2", config(0.01), [0.8, 0.2, 0.6], wall=0.002)
    finished("m-3", config(3e-05, seed=1), [1.0, 0.7, float("nan")], wall=0.0005)
