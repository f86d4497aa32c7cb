"""One line on what the times mean for this model."""

from .results import BenchReport

_WORTHWHILE = 1.1


def advise(report: BenchReport) -> str:
    timed = report.timed
    if differing := [result.label for result in timed.values() if result.losses_agree is False]:
        return (
            f"The losses of {', '.join(differing)} differ from those of {timed[report.reference].label}, "
            "so the times do not compare: run `cgtop check`, and seed any randomness of your own."
        )
    if not timed:
        return "No row could run: mend the causes above."
    if report.card and not report.card.is_cuda:
        return "These are CPU times, and the cpu tape says nothing about CUDA graphs: run this on a GPU."
    ours = timed.get("cgtop") or timed.get("cgtop-compile")
    if ours is None:
        if any(name in report.results for name in ("cgtop", "cgtop-compile")):
            return "cgtop could not run this config: `cgtop check` names the line to change."
        return f"The fastest of these rows is {min(timed.values(), key=lambda r: r.seconds).label}."
    if (replayed := ours.totals.replayed) is not None and replayed < 0.9:
        return f"cgtop replayed only {replayed:.0%} of its steps: `cgtop check` names the line to change."
    gain = report.speedup(ours.name)
    lead = f"{ours.label} is {gain:.1f}x as fast as eager" if gain else f"{ours.label} replays this step"
    fused = report.ratio("cgtop", "cgtop-compile")
    if (ours.totals.data_wait or 0) > 0.8 * ours.seconds:
        return f"{lead}, but it waits for data: raise `data.num_workers`, or use a TensorDataset."
    if fused and fused > _WORTHWHILE:
        return f"{lead}, and compiling makes it {fused:.2f}x as fast again: set `compile: true`."
    if gain and gain < _WORTHWHILE:
        return f"{lead}: the GPU is busy already, so look to precision and kernels, not to graphs."
    if fused:
        return f"{lead}, and compiling adds little: leave `compile` off."
    return f"{lead}: train it in graph mode."
