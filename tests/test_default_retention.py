"""Every entry point takes its default from one place. `tests/released` loads the earlier one."""

import pytest

import replaycompact as rc
from replaycompact.retention import default_retention
from tests.released.stored import adapter, feed, spaces


def sb3(**options):
    pytest.importorskip("stable_baselines3")
    return adapter("sb3").PrioritizedReplayBuffer(8, *spaces(), "cpu", **options).store.retention


def her():
    pytest.importorskip("stable_baselines3")
    from gymnasium.spaces import Dict

    seen, action = spaces()
    goals = Dict({"achieved_goal": seen, "desired_goal": seen})
    return adapter("sb3").PrioritizedHerReplayBuffer(8, goals, action, None, "cpu").store.retention


def torchrl(**options):
    pytest.importorskip("torchrl")
    return adapter("torchrl").make_replay_buffer(64, **options).storage.table.store.retention


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (lambda: rc.ReplayBuffer(8).retention, None),
        (lambda: rc.SequenceBuffer(8, 3, 1).retention, None),
        (sb3, None),
        (lambda: sb3(retention={}), None),
        (her, "episode"),
        (torchrl, None),
        (lambda: torchrl(slice_len=2), 8),
    ],
)
def test_each_buffer_gets_a_default_of_its_own(make, run):
    assert repr(make()) == repr(default_retention(run=run))
    assert make() is not make()


def test_a_dict_of_settings_means_what_keep_top_does_with_them():
    assert repr(sb3(retention={"fraction": 0.5})) == repr(rc.KeepTop(0.5))
    assert repr(sb3(retention={"kind": "KeepTop"})) == repr(rc.KeepTop())


def test_the_default_lets_the_largest_error_go_in_the_end_and_keep_top_does_not():
    for policy, stays in ((None, False), (rc.KeepTop(), True)):
        buffer = feed(rc.ReplayBuffer(16, num_envs=2, retention=policy), range(1))
        buffer.update_priorities(first := buffer.contents().key, [100.0, 100.0])
        assert feed(buffer, range(1, 100)).get(first).valid.tolist() == [stays] * 2


def test_the_defaults_shares_can_be_assigned():
    buffer = rc.ReplayBuffer(16, num_envs=2)
    buffer.retention.fraction, buffer.retention.recent = 0.25, 0.25
    assert feed(buffer, range(9)).contents().action.tolist() == [6, 7, 8, -6, -7, -8]
