import math

import numpy as np
import pytest
import torch

pytest.importorskip("gymnasium")
pytest.importorskip("tyro")
from integrations.cleanrl import rlpd

SOLVED = 90  # MountainCarContinuous's own threshold


@pytest.fixture(autouse=True)
def keep_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("share", [0.5, 0])
def test_it_keeps_every_demonstration_and_draws_its_share(share, tmp_path, monkeypatch):
    data = rlpd.demonstrate(2, seed=0)
    assert data["terminals"].sum() == 2
    # No step of the agent's own has this reward.
    np.savez(tmp_path / "demos.npz", **data | {"rewards": np.full(len(data["rewards"]), 7.0)})
    drawn, learn = [], rlpd.Agent.learn

    def spy(agent, batch):
        drawn.append(int((batch.reward >= 7).sum()))
        return learn(agent, batch)

    monkeypatch.setattr(rlpd.Agent, "learn", spy)
    sizes = {"total_timesteps": 240, "learning_starts": 160, "buffer_size": 80, "batch_size": 16}
    args = rlpd.Args(dataset=tmp_path / "demos.npz", demo_share=share, eval_episodes=1, **sizes)
    args.run_dir = tmp_path
    returns, demos, online = rlpd.main(args)

    assert list(returns) == [240]
    assert drawn == [16 * share] * 20
    assert torch.equal(demos.contents().obs.cpu(), torch.from_numpy(data["observations"]))
    assert (demos.stats()["unmeasured"] < len(demos)) == (share > 0)
    assert online.stats()["evictions"] > 0


def test_another_env_needs_a_dataset(tmp_path):
    with pytest.raises(SystemExit, match="Pass --dataset for Pendulum-v1"):
        rlpd.main(rlpd.Args(env_id="Pendulum-v1", run_dir=tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_it_learns_sooner_with_demonstrations(seed, tmp_path):
    solved_at = {}
    for share in (0.5, 0):
        args = rlpd.Args(demo_share=share, seed=seed, device="cpu", run_dir=tmp_path)
        returns, demos, online = rlpd.main(args)
        assert demos.stats()["evictions"] == 0 < online.stats()["evictions"]
        solved_at[share] = min((t for t, r in returns.items() if r >= SOLVED), default=math.inf)
        last = returns[args.total_timesteps]
        print(f"Seed {seed}, share {share}: solved at {solved_at[share]}, last return {last:.1f}")
    assert solved_at[0.5] <= min(solved_at[0], rlpd.Args.total_timesteps) / 2
