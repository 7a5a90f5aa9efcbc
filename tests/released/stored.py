"""Everything that a user can have stored: how to make it, write it, read it and go on with it.

To pin a release, check it out elsewhere and run, with that checkout as the working directory,

    PYTHONPATH=. python <this file> <this folder>/<its commit>

That writes each object that the folder lacks, and what the release itself did when it went on with
it. Never rewrite a release's files, nor change what `go_on` does with a case that is pinned.
"""

import importlib
import json
import pickle
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import replaycompact as rc


class Case(NamedTuple):
    make: Callable
    go_on: Callable
    write: Callable = lambda thing, path: path.write_bytes(pickle.dumps(thing, 4))
    read: Callable = lambda path: pickle.loads(path.read_bytes())
    needs: str = "torch"


def plain(value):
    """Any result, as JSON's types."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, rc.Batch | rc.SequenceBatch):
        value = vars(value)
    if isinstance(value, Mapping):
        return {name: plain(entry) for name, entry in value.items()}
    if isinstance(value, tuple | list):
        return [plain(entry) for entry in value]
    return value if isinstance(value, int | float | None) else repr(value)


def adapter(name):
    return importlib.import_module(f"replaycompact.integrations.{name}")


def seen(t):
    """Two envs' stacks of two frames at step `t`."""
    return (torch.tensor([[t, t + 1], [t + 100, t + 101]])[..., None] * torch.ones(2)).float()


def feed(buffer, steps, nested=False):
    for t in steps:
        obs, after = ({"eye": seen(u), "clock": [u, u]} if nested else seen(u) for u in (t, t + 1))
        buffer.add(
            *(obs, [t, -t], [t / 4, 1.0], after, [t % 7 == 6, False]),
            truncated=[False, t % 9 == 8],
            td_error=[t * 5 % 11, t * 3 % 7],
            extras={"log_prob": [-t / 8, 0.0]},
        )
    return buffer


def go_on_with_buffer(buffer):
    before = buffer.contents()
    feed(buffer, range(17, 26), nested=isinstance(before.obs, dict))
    buffer.update_priorities(before.key, before.key % 5 / 2)
    after, counts = buffer.contents(), ("added", "evictions", "compactions", "dropped_updates")
    settings = buffer.capacity, buffer.priority, buffer.retention.fraction, buffer.beta
    stats = [buffer.stats()[name] for name in counts]
    return before, after, buffer.priorities(after.key), buffer.sample(4), settings, stats


def annealed(buffer):
    buffer.beta = 0.7
    buffer.sample(2)
    return buffer


TOP = rc.KeepTop(0.5, 0.25)
BUFFERS = {
    "plain": lambda: annealed(
        feed(rc.ReplayBuffer(16, num_envs=2, seed=1, retention=TOP), range(17))
    ),
    "unwritten": lambda: rc.ReplayBuffer(16, num_envs=2, seed=1, retention=TOP),
    "ring": lambda: feed(
        rc.ReplayBuffer(12, num_envs=2, seed=2, retention=rc.KeepNewest(), priority=rc.Uniform()),
        range(17),
    ),
    "n_step": lambda: feed(
        rc.ReplayBuffer(
            20,
            num_envs=2,
            seed=3,
            n_step=3,
            gamma=0.5,
            retention=rc.KeepRandom(0.5, 0.25),
            priority=rc.LossAdjusted(),
            storage_dtypes={"obs.eye": torch.bfloat16},
        ),
        range(17),
        nested=True,
    ),
    "frames": lambda: feed(
        rc.ReplayBuffer(
            24, num_envs=2, seed=4, n_step=2, retention=TOP, frames=rc.SharedFrames(stack=2)
        ),
        range(17),
    ),
    "sequences": lambda: feed(
        rc.SequenceBuffer(8, 3, 1, num_envs=2, seed=5, retention=TOP), range(17)
    ),
}


def buffer_cases(name, make):
    def from_state_dict(path):
        buffer = make()
        buffer.compact(0)
        buffer.load_state_dict(torch.load(path, weights_only=True))
        return buffer

    def write_state_dict(buffer, path):
        torch.save(buffer.state_dict(), path)

    kind = rc.SequenceBuffer if name == "sequences" else rc.ReplayBuffer
    return {
        f"{name}.pickle": Case(make, go_on_with_buffer),
        f"{name}.zip": Case(make, go_on_with_buffer, kind.save, kind.load),
        f"{name}.state.pt": Case(make, go_on_with_buffer, write_state_dict, from_state_dict),
    }


def history():
    made = rc.HistoryBuffer(3, 2)
    made.append(seen(0))
    made.append(seen(1), mask=[True, False])
    return made


def delay():
    made = rc.DelayBuffer(2, 2)
    made.set_delays([2, 1])
    made.step(seen(0))
    return made


def five():
    rows = torch.arange(8.0).view(2, 4)
    return [rows.clone() for _ in range(5)] + [rows * 3 % 5 - 2]


def policies():
    return [
        *(rc.Proportional(0.7, 0.5, normalize="buffer"), rc.LossAdjusted(), rc.Uniform()),
        *(TOP, rc.KeepRandom(0.5, 0.25), rc.KeepNewest()),
    ]


def go_on_with_policies(stored):
    buffers = [
        rc.ReplayBuffer(12, num_envs=2, seed=0, priority=priority, retention=retention)
        for priority, retention in zip(stored[:3], stored[3:], strict=True)
    ]
    return [feed(buffer, range(12)).sample(4) for buffer in buffers]


def spaces():
    import gymnasium

    return gymnasium.spaces.Box(0, 200, (2, 2)), gymnasium.spaces.Discrete(50)


def feed_as_sb3(buffer, steps):
    for t in steps:
        obs, after, done = seen(t).numpy(), seen(t + 1).numpy(), np.array([t % 7 == 6, False])
        buffer.add(obs, after, np.array([t, t]), np.array([t / 4, 1]), done, [{}, {}])
    return buffer


def feed_rainbow(buffer, steps):
    for t in steps:
        buffer.add(seen(t)[0], t, t / 4, seen(t + 1)[0], t % 7 == 6)
    return buffer


def sb3_buffer():
    options = {"retention": TOP, "n_steps": 2, "gamma": 0.5, "frames": {"stack": 2}, "seed": 6}
    made = adapter("sb3").PrioritizedReplayBuffer(24, *spaces(), "cpu", 2, **options)
    return feed_as_sb3(made, range(17))


def go_on_with_sb3_buffer(buffer):
    return feed_as_sb3(buffer, range(17, 26)).store.contents(), buffer.store.sample(4)


def sb3_agent():
    options = {"priority": rc.Proportional(0.7), "retention": TOP, "frames": rc.SharedFrames(1)}
    return new_sb3_agent(options).learn(28)


def new_sb3_agent(options):
    from stable_baselines3 import DQN

    return DQN(
        "MlpPolicy",
        "CartPole-v1",
        buffer_size=16,
        learning_starts=8,
        batch_size=4,
        policy_kwargs={"net_arch": []},
        replay_buffer_class=adapter("sb3").PrioritizedReplayBuffer,
        replay_buffer_kwargs=options,
        device="cpu",
        seed=0,
    )


def write_sb3_agent(agent, path):
    agent.save(path / "model.zip")
    agent.save_replay_buffer(path / "buffer.pkl")


def read_sb3_agent(path):
    from stable_baselines3 import DQN

    agent = DQN.load(path / "model.zip", device="cpu")
    agent.fresh_store = agent.replay_buffer.store
    agent.load_replay_buffer(path / "buffer.pkl")
    return agent


def go_on_with_sb3_agent(agent):
    import gymnasium

    fresh, store = agent.fresh_store, agent.replay_buffer.store
    rows = store.contents()
    held = rows, store.priorities(rows.key), fresh.priority, fresh.retention.fraction
    agent.set_env(gymnasium.make("CartPole-v1"))
    agent.learn(8, reset_num_timesteps=False)
    return *held, fresh.frames.stack, agent.replay_buffer.store.stats()["added"]


def feed_torchrl(buffer, steps):
    from tensordict import TensorDict

    for t in steps:
        entries = {
            "obs": seen(t),
            "next": {"reward": seen(t)[:, 0]},
            "td_error": seen(t)[:, 0, 0] % 7,
        }
        buffer.extend(TensorDict(entries, [2]))
    return buffer


def torchrl_buffer(steps=9):
    made = adapter("torchrl").make_replay_buffer(8, retention=TOP, batch_size=4, seed=steps)
    return feed_torchrl(made, range(steps))


def go_on_with_torchrl(buffer):
    feed_torchrl(buffer, range(9, 12))
    return buffer[:].to_dict(), buffer.sample().to_dict(), buffer.write_count


def read_torchrl_dump(path):
    (buffer := torchrl_buffer(0)).loads(path)
    return buffer


def read_torchrl_state(path):
    (buffer := torchrl_buffer(0)).load_state_dict(torch.load(path, weights_only=False))
    return buffer


def sharded():
    made = adapter("ray").ShardedReplayBuffer(16, 2, num_envs=2, retention=TOP, seed=7, timeout=400)
    made.beta = 0.7
    return feed(made, range(17))


def write_sharded(buffer, path):
    buffer.save(path)
    buffer.close()
    (path / ".lock").unlink(missing_ok=True)


def go_on_with_sharded(buffer):
    """A loaded handle draws with a new seed, so this draws until it has seen every row."""
    batch = buffer.sample(4096)
    keys, first = np.unique(batch.key, return_index=True)
    held = len(buffer), buffer.beta, keys, batch.obs[first], buffer.priorities(keys)
    buffer.close()
    return held


# Made with no `retention`, and read into something that is made with none. They go on for long
# enough that any other policy would keep other rows.


def go_on_for_long(buffer):
    feed(buffer, range(17, 50))
    buffer.retention.fraction, buffer.retention.recent = 0.5, 0.125
    return feed(buffer, range(50, 70)).contents().key, repr(buffer.retention)


def default_cases(name, new):
    def from_state_dict(path):
        (buffer := new()).load_state_dict(torch.load(path, weights_only=True))
        return buffer

    case, kind = Case(lambda: feed(new(), range(17)), go_on_for_long), type(new())
    return {
        f"default_{name}.pickle": case,
        f"default_{name}.zip": case._replace(write=kind.save, read=kind.load),
        f"default_{name}.state.pt": case._replace(
            write=lambda buffer, path: torch.save(buffer.state_dict(), path), read=from_state_dict
        ),
    }


def default_sb3_buffer(steps):
    made = adapter("sb3").PrioritizedReplayBuffer(16, *spaces(), "cpu", 2, seed=6)
    return feed_as_sb3(made, range(steps))


def go_on_with_default_sb3_buffer(buffer):
    store = feed_as_sb3(buffer, range(17, 50)).store
    return store.contents().key, repr(store.retention)


def read_into_new_sb3_agent(path):
    (agent := new_sb3_agent(None)).load_replay_buffer(path / "buffer.pkl")
    return agent


def go_on_with_default_agent(agent):
    import gymnasium

    agent.set_env(gymnasium.make("CartPole-v1"))
    store = agent.learn(40).replay_buffer.store
    return repr(store.retention), store.stats()["added"], len(store)


def default_torchrl(steps=9):
    return feed_torchrl(adapter("torchrl").make_replay_buffer(8, seed=steps), range(steps))


def go_on_with_default_torchrl(buffer):
    return feed_torchrl(buffer, range(9, 30))[:]["index"].sort().values


def read_default_torchrl(path):
    buffer = default_torchrl(0)
    if path.is_dir():
        buffer.loads(path)
    else:
        buffer.load_state_dict(torch.load(path, weights_only=False))
    return buffer


def default_sharded():
    made = adapter("ray").ShardedReplayBuffer(16, 1, num_envs=2, seed=7, timeout=400)
    return feed(made, range(17))


def go_on_with_default_sharded(buffer):
    policy = repr(buffer).split("retention=")[1].split(")")[0]
    return policy, go_on_with_sharded(buffer)


DEFAULTS = {
    **default_cases("plain", lambda: rc.ReplayBuffer(16, num_envs=2, seed=1)),
    **default_cases("sequences", lambda: rc.SequenceBuffer(8, 3, 1, num_envs=2, seed=5)),
    **{
        f"default_sb3_{name}.pickle": Case(
            lambda steps=steps: default_sb3_buffer(steps),
            go_on_with_default_sb3_buffer,
            needs="stable_baselines3",
        )
        for name, steps in (("buffer", 17), ("unused", 0))
    },
    **{
        f"default_sb3_{name}": Case(
            lambda: new_sb3_agent(None).learn(28),
            go_on_with_default_agent,
            write_sb3_agent,
            read,
            "stable_baselines3",
        )
        for name, read in (("agent", read_sb3_agent), ("new_agent", read_into_new_sb3_agent))
    },
    "default_torchrl.pickle": Case(default_torchrl, go_on_with_default_torchrl, needs="torchrl"),
    **{
        f"default_torchrl{suffix}": Case(
            default_torchrl, go_on_with_default_torchrl, write, read_default_torchrl, "torchrl"
        )
        for suffix, write in (
            ("_dump", lambda buffer, path: buffer.dumps(path)),
            (".state.pt", lambda buffer, path: torch.save(buffer.state_dict(), path)),
        )
    },
    "default_ray": Case(
        default_sharded,
        go_on_with_default_sharded,
        write_sharded,
        lambda path: adapter("ray").ShardedReplayBuffer.load(path),
        "ray",
    ),
}

CASES = {
    **DEFAULTS,
    **{file: case for entry in BUFFERS.items() for file, case in buffer_cases(*entry).items()},
    "batch.pickle": Case(lambda: BUFFERS["n_step"]().sample(3), lambda batch: rc.cat([batch] * 2)),
    "sequence_batch.pickle": Case(lambda: BUFFERS["sequences"]().sample(3), lambda batch: batch),
    "policies.pickle": Case(policies, go_on_with_policies),
    "history.pickle": Case(history, lambda h: (h.append(seen(2)), h.window(), h.lengths)),
    "delay.pickle": Case(delay, lambda d: [d.step(seen(t)) for t in (1, 2, 3)]),
    "workspace.pickle": Case(
        rc.Workspace, lambda w: rc.compact_(five(), five()[5], 2, workspace=w)
    ),
    "compactor.pickle": Case(lambda: rc.InplacePERCompactor(1, 1), lambda c: c.compact(*five(), 2)),
    "hook.pickle": Case(
        lambda: adapter("hook").CleanRLReplayBufferInplaceHook(1, 1, 2),
        lambda hook: hook(*five()),
    ),
    "cleanrl.pickle": Case(
        lambda: feed_as_sb3(
            adapter("cleanrl").ReplayBuffer(12, *spaces(), "cpu", 2, seed=8), range(17)
        ),
        lambda buffer: feed_as_sb3(buffer, range(17, 20)).sample(4),
        needs="gymnasium",
    ),
    "cleanrl_samples.pickle": Case(
        lambda: [CASES[name].make().sample(2) for name in ("cleanrl.pickle", "rainbow.pickle")],
        lambda both: [samples._asdict() for samples in both],
        needs="gymnasium",
    ),
    "rainbow.pickle": Case(
        lambda: feed_rainbow(
            adapter("cleanrl").PrioritizedReplayBuffer(6, (2, 2), "cpu", 3, 0.5, seed=9), range(17)
        ),
        lambda buffer: feed_rainbow(buffer, range(17, 20)).sample(4),
        needs="gymnasium",
    ),
    "sb3_buffer.pickle": Case(sb3_buffer, go_on_with_sb3_buffer, needs="stable_baselines3"),
    "sb3_agent": Case(
        sb3_agent, go_on_with_sb3_agent, write_sb3_agent, read_sb3_agent, "stable_baselines3"
    ),
    "torchrl.pickle": Case(torchrl_buffer, go_on_with_torchrl, needs="torchrl"),
    "torchrl_dump": Case(
        torchrl_buffer, go_on_with_torchrl, lambda b, at: b.dumps(at), read_torchrl_dump, "torchrl"
    ),
    "torchrl.state.pt": Case(
        torchrl_buffer,
        go_on_with_torchrl,
        lambda buffer, path: torch.save(buffer.state_dict(), path),
        read_torchrl_state,
        "torchrl",
    ),
    "ray": Case(
        sharded,
        go_on_with_sharded,
        write_sharded,
        lambda path: adapter("ray").ShardedReplayBuffer.load(path),
        "ray",
    ),
}


def main(folder):
    folder.mkdir(exist_ok=True)
    pinned = folder / "results.json"
    results = json.loads(pinned.read_text()) if pinned.exists() else {}
    with adapter("ray").local_cluster(num_cpus=1, object_store_memory=2**27):
        for name, case in CASES.items():
            if name in results:
                continue
            case.write(case.make(), folder / name)
            results[name] = plain(case.go_on(case.read(folder / name)))
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    pinned.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
