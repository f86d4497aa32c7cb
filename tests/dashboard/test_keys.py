import numpy as np
import pytest
import scripted_run as runs
from piloting import piloted, watching
from scripted_run import EAGER

from cgtop.core.protocol import events as ev
from cgtop.core.protocol.codes import finding
from cgtop.core.protocol.state import Reset
from cgtop.core.runs.feed import Link


def top(text):
    return text.splitlines()[0]


@piloted
async def test_keys_send_their_commands_from_any_page():
    script = runs.trained()
    async with watching(script) as user:
        await user.press("m", "d", "r", "o", "space", "question_mark", "c", "v", "p")
    assert script.sent == ["eager", "recapture", "pause", "checkpoint", "verify", "profile"]


@piloted
async def test_the_mode_shown_is_the_mode_that_ran():
    script = runs.trained()
    async with watching(script) as user:
        assert "GRAPH sealed   → eager" in top(await user.press("m"))
        script.add(ev.ModeChanged, script.step, "eager")
        assert "GRAPH" in top(user.look()) and "Switching" not in user.text
        script.train(1, EAGER)
        assert "EAGER   training" in top(user.look())
        await user.press("m")
    assert script.sent == ["eager", "graph"]


@piloted
async def test_quick_presses_alternate_and_a_held_key_queues_one_job():
    script = runs.trained()
    async with watching(script) as user:
        await user.press("m", "m", "m", "space", "space", "c", "c", "c")
        script.now += 1
        await user.press("c")
    assert script.sent == ["eager", "graph", "eager", "pause", "resume", "checkpoint", "checkpoint"]


@piloted
async def test_space_resumes_a_run_that_someone_else_paused():
    script = runs.trained().add(ev.StatusChanged, "paused")
    async with watching(script) as user:
        assert "PAUSED" in top(user.text) and "ETA" not in user.text and "space resume" in user.text
        await user.press("space")
    assert script.sent == ["resume"]


@piloted
async def test_answers_show_and_then_go():
    script = runs.trained()
    async with watching(script) as user:
        assert "Writing a checkpoint" in await user.press("question_mark", "c")
        script.add(ev.Checkpointed, 41_230, "/runs/step-41230.pt")
        assert "checkpoint at step 41,230: /runs/step-41230.pt" in user.look()
        await user.press("r")
        script.add(ev.Message, "model.py:3: invalid syntax", "warning").add(
            ev.ModeChanged, 1, "graph", "as before"
        )
        assert "model.py:3: invalid syntax" in user.look()
        script.now += 20
        assert "invalid syntax" not in user.look()


@pytest.mark.parametrize(
    ("same", "title"), [(True, "Verified at step 7"), (False, "Verify failed at step 7")]
)
@piloted
async def test_verify_shows_its_verdict_and_only_a_failure_stays(same, title):
    script = runs.trained()
    async with watching(script) as user:
        await user.press("d", "v")
        script.add(ev.Verified, 7, same, "compared `head.weight`")
        assert f"{title} ─" in user.look() and "│ compared `head.weight`" in user.text
        script.now += 60
        assert (title in user.look()) != same


@piloted
async def test_a_verify_that_could_not_run_is_no_failure():
    script = runs.trained()
    async with watching(script) as user:
        await user.press("v")
        script.add(ev.Verified, 7, False, "Not verified: too early.", compared=False)
        assert "Nothing was compared" in user.look() and "failed" not in user.text
        script.now += 60
        assert "Nothing was compared" not in user.look()


@pytest.mark.parametrize("host", ["", "box"])
@piloted
async def test_only_this_machines_paths_are_shortened(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / "model.py"
    async with watching(runs.fallen_back(Link("live", host=host), file=str(file)), (240, 40)) as user:
        shown = str(file) if host else "model.py"
        assert f" {shown}:31: error" in await user.press("o")
        assert f"· {shown}:31" in await user.press("d") and f" {shown}:40 in step" in user.text
        assert (f"Edit {file}:31 on box" in await user.press("e")) == bool(host)


@piloted
async def test_profile_waits_for_each_mode():
    script = runs.trained()
    async with watching(script) as user:
        assert "profiling a few steps" in await user.press("p")
        runs.profiled(script, "graph")
        assert "to compare with eager" in user.look() and "/runs/graph.json" in user.text
        await user.press("m", "p")
        runs.profiled(script, "eager")
        assert "GPU idle 97% 12%" in " ".join(user.look().split())


@piloted
async def test_stopping_waits_for_the_run_to_end():
    script = runs.trained()
    async with watching(script) as user:
        assert "Stop the run" not in await user.press("q", "escape")
        assert "stopping" in top(await user.press("q", "s"))
        assert script.sent == ["stop"] and user.app.return_code is None
        script.add(ev.Phase, "checkpointing")
        assert "stopping after checkpointing" in top(user.look())
        script.add(ev.StatusChanged, "stopped")
        user.app.tick()
        assert user.app.return_code == 0


@pytest.mark.parametrize(
    ("link", "status", "keys", "sent"),
    [
        ("live", "running", ["q", "l"], []),
        ("live", "running", ["d", "q", "q", "q"], []),
        ("live", "running", ["o", "ctrl+c", "ctrl+c", "ctrl+c"], ["stop"]),
        ("read-only", "running", ["q"], []),
        ("ended", "finished", ["q"], []),
    ],
)
@piloted
async def test_ways_out(link, status, keys, sent):
    script = runs.built(link=Link(link)).add(ev.StatusChanged, status)
    async with watching(script) as user:
        await user.press(*keys[:-1])
        assert user.app.return_code is None
        await user.pilot.press(keys[-1])
        assert user.app.return_code == 0
    assert script.sent == sent


@piloted
async def test_only_a_bad_config_closes_the_dashboard():
    script = runs.starting().add(ev.StatusChanged, "failed", "out of memory")
    async with watching(script) as user:
        assert "out of memory" in user.look() and user.app.return_code is None
        script.add(ev.StatusChanged, "failed", "linear.yaml:3: no such class", bad_config=True)
        user.app.tick()
        assert user.app.return_code == 0


@pytest.mark.parametrize(
    ("link", "shown", "refusal"),
    [
        (
            Link("reconnecting", "ssh ended", "box"),
            "is 9 s old. ssh ended",
            "Not sent: the link is reconnecting",
        ),
        (
            Link("read-only", "use cgtop attach box:linear", "box"),
            "○ read-only",
            "use cgtop attach box:linear",
        ),
        (Link("ended", "the journal is too new"), "LOST", "The run has ended"),
    ],
)
@piloted
async def test_a_link_that_cannot_carry_a_command_says_so(link, shown, refusal):
    script = runs.trained()
    async with watching(script) as user:
        script.link, script.now = link, script.now + 9
        assert shown in user.look()
        assert refusal in await user.press("m") and "→" not in top(user.text)
    assert script.sent == []


@piloted
async def test_a_stale_link_shows_until_the_run_speaks_again():
    script = runs.trained()
    async with watching(script) as user:
        script.link = Link("stale")
        assert "No word from the run" in user.look() and "stale" in top(user.text)
        script.link = Link("live")
        assert "No word" not in user.look()


@piloted
async def test_a_reset_replaces_the_history():
    script = runs.trained()
    async with watching(script) as user:
        script.step = 0
        script.add(Reset).add(ev.Started, "again", "box", 1).steps(loss=np.ones(5))
        assert "again" in top(user.look()) and "step 5 " in user.text.replace("\n", " ")
        assert "µs" not in user.text and "lr" not in user.text


@piloted
async def test_chart_keys():
    async with watching(runs.trained()) as user:
        first = user.text
        assert " log ─╮" in first and " log ─╮" not in await user.press("l")
        assert await user.press("l") == first
        assert "last 10,000" in await user.press("plus")
        assert "last 3,000" in await user.press("equals_sign")
        assert await user.press("0") == first
        assert await user.press("plus", "minus", "minus") == first
        assert (await user.press("tab")).splitlines()[2].startswith("╭─ loss scale")
        assert await user.press("shift+tab") == first


@piloted
async def test_output_follows_holds_still_when_scrolled_and_filters():
    script = runs.built()
    for index in range(100):
        script.add(ev.Output, f"print {index}.")
    async with watching(script, (80, 24)) as user:
        assert "print 99." in await user.press("o")
        held = await user.press("pageup")
        script.add(ev.Output, "the newest")
        assert "print 99." not in held and user.look() == held
        assert "linear started" in await user.press("home")
        assert "the newest" in await user.press("end")
        assert "linear started" not in await user.press("tab", "home")
        assert "print" not in await user.press("tab") and "linear started" in user.text


@piloted
async def test_findings_are_browsed_errors_first_and_clear_after_a_fix():
    script = runs.fallen_back()
    async with watching(script) as user:
        await user.press("d")
        keywords = [part for row in user.rows for part in row if part.text in ("def", "return")]
        assert len(keywords) == 2 and all(part.style.color.name == "blue" for part in keywords)
        assert "host-read · rank 1 · /srv/project/model.py:44" in await user.press("down")
        assert "side-effect · /srv/project/model.py:12" in await user.press("down", "down", "r")
        script.add(ev.Findings, 903, ()).add(ev.Captured, 903, 9, 0, 0.1).add(ev.ModeChanged, 903, "graph")
        script.train(10)
        assert "found nothing" in user.look() and "GRAPH" in top(user.text)
        assert "Not captured" not in await user.press("escape")


@piloted
async def test_what_cgtop_handles_by_itself_does_not_read_as_a_fault():
    cured = finding("cured", "On a GPU, cgtop runs SGD fused.", fix="Leave it out.", file="a.py", line=1)
    async with watching(runs.trained().add(ev.Findings, 3, (cured,))) as user:
        screens = [user.text, await user.press("d")]
        assert "a.py:1: handled for you: On a GPU" in screens[0] and "nothing to fix" in screens[1]
        assert not any(word in text for text in screens for word in ("note", "cured", "Leave it out"))


@piloted
async def test_every_rank_is_on_the_gauges_page():
    async with watching(runs.ranked(16), (80, 24)) as user:
        assert "g all 16" in user.text
        rows = (await user.press("g")).splitlines()[3:19]
        assert [int(row.split()[1]) for row in rows] == list(range(16))
        assert "50 µs  GPU 2" in rows[2] and "88%" in rows[2]


@pytest.mark.parametrize(
    ("event", "shown"),
    [
        ((ev.GpuUnusable, "torch 2.13.0+cpu is a CPU build."), ["the GPU cannot be used", "is a CPU build"]),
        ((ev.Stalled, 1200, 30.0, 600.0), ["Stalled after step 1,200", "The run fails after 10"]),
    ],
)
@piloted
async def test_an_unusable_gpu_and_a_stall_get_a_banner(event, shown):
    async with watching(runs.trained().add(*event), (80, 24)) as viewer:
        assert all(words in viewer.text for words in shown)
