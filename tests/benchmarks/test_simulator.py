"""The plain-torch baselines do the same work as ours, and both comparisons run."""

import pytest
import torch

import replaycompact as rc
from benchmarks import history, simulator
from benchmarks.harness import Report
from benchmarks.workloads import plain


def test_history_is_held_against_the_faster_roll():
    history.run(report := Report("test", small=True))
    case, times = next(iter(report.timings.items()))
    rolled = min(times[name].median for name in ("clone and roll", "clone and roll, time-major"))
    gain = report.figures[case]["speed-up over the faster roll"].value
    assert gain == rolled / times["ours"].median


def test_the_plain_buffer_keeps_the_rows_that_ours_does():
    options = {"num_envs": 3, "device": "cpu", "gamma": 0.5, "n_step": 1}
    options["retention"] = rc.KeepTop(0.75, 0.25)
    ours, theirs = rc.ReplayBuffer(24, **options), plain.Ring(24, prioritized=True, **options)
    generator = torch.Generator().manual_seed(0)
    for step in range(30):
        names, errors = 3.0 * step + torch.arange(3), torch.randint(4, (3,), generator=generator)
        ours.add(names, names, names, names, names < 0, td_error=errors)
        theirs.add(names, names, names, names, names < 0)
        theirs.update_priorities(3 * (theirs._next - 1) + torch.arange(3), errors)
    drawn = theirs.sample(2000, beta=1, out=None)
    rows = ours.contents()
    assert torch.equal(theirs._fields[0][: theirs._filled].T.flatten(), rows.obs)
    assert set(drawn.obs.tolist()) >= set(rows.obs[ours.priorities(rows.key) > 0].tolist())


def test_the_program_sees_the_same_world_on_plain_buffers(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")

    def observations(name):
        torch.manual_seed(0)
        with simulator.buffers(name):
            envs = simulator.program.LaggedPendulums(16, simulator.program.Args(device="cpu"))
        envs.envs.clock.random_(190, 200)
        return [torch.cat([envs.step(a)[0], envs.observe()]) for a in torch.randn(15, 16, 1)]

    torch.testing.assert_close(*map(observations, (simulator.OURS, simulator.SAME)), rtol=0, atol=0)
    monkeypatch.setenv("PLOT", str(tmp_path / "curves.png"))
    simulator.run(report := Report("test", small=True))
    (figures,) = report.figures.values()
    rates = [figures[f"{name}: env steps"].value for name in (simulator.OURS, simulator.SAME)]
    assert figures["speed over plain torch"].value == rates[0] / rates[1]
    assert (tmp_path / "curves.png").stat().st_size > 1000
