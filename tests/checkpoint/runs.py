"""A training run's use of a buffer, whose every step depends only on its number."""

import torch
from torch.utils._pytree import tree_leaves

import replaycompact as rc

ENVS = 3


class KeepRewarding(rc.Retention):
    def __init__(self, sign=1.0):
        super().__init__(0.5, 0.25)
        self.sign = sign

    def score(self, rows):
        return self.sign * rows.reward


def add(buffer, step):
    generator = torch.Generator().manual_seed(step)

    def random(*shape):
        return torch.rand(ENVS, *shape, generator=generator)

    def observe():
        return {"pixels": (random(2, 3) * 256).byte(), 7: (random(4), random() > 0.5)}

    buffer.add(
        observe(),
        (random() * 9).long(),
        random(),
        observe(),
        random() < 0.1,
        truncated=random() < 0.1,
        td_error=random() * 5 if step % 2 else None,
        mask=random() < torch.tensor([1.0, 0.9, 0.6]) if step % 5 else None,
        extras={"log_prob": random().double()},
    )


def play(buffer, steps, *, every=1):
    """Everything that the run sees of the buffer."""
    seen = []
    for step in steps:
        add(buffer, step)
        if step % every == 0 and len(buffer):
            batch = buffer.sample(8)
            errors = torch.rand(8, generator=torch.Generator().manual_seed(step))
            # Shifted keys name rows that are gone as well as rows that are not.
            buffer.update_priorities(torch.cat([batch.key[:6], batch.key[6:] // 2]), errors * 3)
            seen.append(batch)
        seen.append(len(buffer))
    return [*seen, *look(buffer)]


def look(buffer):
    contents, stats = buffer.contents(), buffer.stats()
    del stats["compaction_seconds"], stats["scratch_bytes"]
    return [contents, buffer.priorities(contents.key), stats]


def assert_same(left, right):
    for ours, theirs in zip(tree_leaves(left), tree_leaves(right), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)


def used(steps=30, capacity=24, **options):
    buffer = rc.ReplayBuffer(capacity, num_envs=ENVS, **{"seed": 0, "n_step": 3} | options)
    play(buffer, range(steps))
    return buffer
