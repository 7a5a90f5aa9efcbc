import numpy as np
import pytest
import torch

import replaycompact as rc


@pytest.mark.parametrize(
    ("terminated", "truncated", "discounts"),
    [(1, 0, [0, 0]), (0, 1, [0.25, 0.5]), (1, 1, [0, 0])],
)
def test_an_episodes_last_steps_get_shorter_horizons(backend, terminated, truncated, discounts):
    buffer = backend.buffer(8, n_step=3, gamma=0.5)
    for step, reward in enumerate([1, 2, 4]):
        end = step == 1
        buffer.add([step], [0], reward, [step + 10], end * terminated, truncated=end * truncated)
    rows = buffer.contents()
    assert rows.reward.tolist() == [2, 2]
    assert rows.discount.tolist() == discounts
    assert (rows.obs.tolist(), rows.next_obs.tolist()) == ([0, 1], [11, 11])
    assert rows.terminated.tolist() == [terminated] * 2
    assert rows.truncated.tolist() == [truncated] * 2


def test_end_episodes_closes_only_the_masked_envs(backend):
    buffer = backend.buffer(8, num_envs=2, n_step=3, gamma=0.5)
    buffer.end_episodes()
    buffer.add([0, 0], [0, 0], [1, 1], [1, 1], [0, 0])
    buffer.end_episodes([True, False])
    for obs in (50, 51):
        buffer.add([obs] * 2, [0, 0], [4, 4], [obs + 1] * 2, [0, 0])
    rows = buffer.contents()
    assert (rows.reward.tolist(), rows.discount.tolist()) == ([1, 4], [0.5, 0.125])
    assert (rows.next_obs.tolist(), rows.truncated.tolist()) == ([1, 52], [True, False])


def folded(stream, n, gamma):
    """One env's rows, from (name, reward, terminated, truncated) for each of its steps."""
    rows = {}
    for first in range(len(stream)):
        window = stream[first : first + n]
        ends = [k for k, step in enumerate(window) if step[2] or step[3]]
        window = window[: ends[0] + 1] if ends else window
        if ends or len(window) == n:
            name, _, terminated, truncated = window[-1]
            total = sum(gamma**k * step[1] for k, step in enumerate(window))
            discount = 0 if terminated else gamma ** len(window)
            rows[stream[first][0]] = [-name, terminated, truncated, total, discount]
    return rows


@pytest.mark.parametrize("n", [1, 2, 3, 8])
@pytest.mark.parametrize(
    ("slots", "retention"),
    [(200, rc.KeepTop()), (12, rc.KeepTop(0.75, 0.75)), (2, rc.KeepNewest()), (9, rc.KeepNewest())],
    ids=["roomy", "compacting", "tiny ring", "ring"],
)
def test_rows_equal_those_of_each_env_alone(backend, n, slots, retention):
    if backend.interpreted and (n, slots) not in ((3, 12), (3, 2), (8, 9)):
        pytest.skip("the interpreter runs a few of these")
    rng, envs, steps = np.random.default_rng(n), 3, 24 if backend.interpreted else 90
    names = np.arange(envs * steps).reshape(envs, steps)
    rewards = rng.normal(size=names.shape).astype(np.float32)
    terminated, truncated, skipped = rng.random((3, envs, steps)) < [[[0.08]], [[0.08]], [[0.2]]]
    # What a masked step holds must not matter.
    rewards[skipped] = np.nan
    buffer = backend.buffer(envs * slots, num_envs=envs, n_step=n, gamma=0.9, retention=retention)
    buffer.extend(
        {"name": names}, names + 1, rewards, {"name": -names}, terminated,
        truncated=truncated, mask=~skipped, td_error=names + 0.5, extras={"twice": 2 * names},
    )  # fmt: skip

    rows = buffer.contents()
    stored = rows.obs["name"]
    assert torch.equal(rows.action, stored + 1)
    assert torch.equal(rows.extras["twice"], 2 * stored)
    assert torch.equal(buffer.priorities(rows.key), stored + 0.5)
    columns = (rows.next_obs["name"], rows.terminated, rows.truncated, rows.reward, rows.discount)
    found, total = torch.stack(columns, 1).cpu().numpy(), 0
    for env in range(envs):
        stream = zip(
            names[env], rewards[env].tolist(), terminated[env], truncated[env], strict=True
        )
        wanted = folded(
            [s for s, skip in zip(stream, skipped[env], strict=True) if not skip], n, 0.9
        )
        mine = (stored // steps == env).cpu().numpy()
        newest = list(wanted)[-mine.sum() :]
        assert mine.sum() >= min(len(wanted), slots * 3 // 4)
        assert stored[mine].tolist() == newest
        np.testing.assert_allclose(found[mine], [wanted[name] for name in newest], rtol=1e-6)
        total += len(wanted)
    assert buffer.stats()["added"] == total


def test_a_step_without_an_error_is_unmeasured_and_not_counted_as_nan(backend):
    buffer = backend.buffer(8, n_step=2)
    buffer.add([0], [0], 0, [0], False, td_error=3)
    buffer.add([0], [0], 0, [0], False)
    buffer.add([0], [0], 0, [0], True, td_error=2)
    assert buffer.priorities(buffer.contents().key).tolist() == [3, 3, 2]
    assert (buffer.stats()["unmeasured"], buffer.stats()["nonfinite_updates"]) == (1, 0)
