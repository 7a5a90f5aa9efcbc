"""Steps of stacked observations, as wrappers make them and as careless callers do."""

import numpy as np
import torch
from torch.utils import _pytree as pytree


class Stream:
    """Envs that stack frames along `dim`. With `messy`, every convention is mixed, and broken."""

    def __init__(self, envs, frame=(1, 5), stack=4, dim=0, *, dtype="uint8", **options):
        self.envs, self.frame, self.stack, self.dim, self.dtype = envs, frame, stack, dim, dtype
        self.ends, self.messy = options.pop("ends", 0.1), options.pop("messy", False)
        self.padding = options.pop("padding", "zero")
        self.rng = np.random.default_rng(options.pop("seed", 0))
        assert not options
        self.frames = [self.reset() for _ in range(envs)]

    def new(self):
        size = np.prod(self.frame) * np.dtype(self.dtype).itemsize
        # Any bits at all, so floats have NaNs of many kinds.
        return (
            self.rng.integers(256, size=size, dtype=np.uint8).view(self.dtype).reshape(self.frame)
        )

    def reset(self):
        first = self.new()
        zero = self.chance(0.5) or (self.padding == "zero" and not self.messy)
        return [np.zeros_like(first) if zero else first] * (self.stack - 1) + [first]

    def chance(self, share):
        return self.messy and self.rng.random() < share

    def damaged(self, frames):
        """One bit of one frame differs, which only a full comparison finds."""
        frames, j = list(frames), self.rng.integers(self.stack)
        frames[j] = frames[j].copy()
        raw = frames[j].reshape(-1).view(np.uint8)
        raw[self.rng.choice([0, -1, self.rng.integers(len(raw))])] ^= 1
        return frames

    def step(self):
        done, obs, after = self.rng.random(self.envs) < self.ends, [], []
        for env, frames in enumerate(self.frames):
            later = [*frames[1:], frames[-1] if self.chance(0.1) else self.new()]
            self.frames[env] = self.reset() if done[env] or self.chance(0.05) else later
            if self.chance(0.5 if done[env] else 0.03):
                later = frames if self.chance(0.3) else self.frames[env]
            obs.append(self.damaged(frames) if self.chance(0.1) else frames)
            after.append(self.damaged(later) if self.chance(0.1) else later)
        obs, after = (np.stack([np.concatenate(f, self.dim) for f in x]) for x in (obs, after))
        cut = self.rng.random(self.envs) < 0.5
        step = {
            "obs": obs,
            "action": self.rng.integers(9, size=self.envs),
            "reward": self.rng.random(self.envs),
            "next_obs": after,
            "terminated": done & ~cut,
            "truncated": done & cut,
            "td_error": self.rng.random(self.envs),
        }
        return step | ({"mask": self.rng.random(self.envs) < 0.8} if self.messy else {})

    def steps(self, count):
        steps = [self.step() for _ in range(count)]
        return {name: np.stack([step[name] for step in steps], 1) for name in steps[0]}

    def feed(self, count, *buffers):
        for _ in range(count):
            step = self.step()
            for buffer in buffers:
                buffer.add(**step)


def assert_same(ours, theirs):
    """Bit for bit, which `==` does not say of NaNs."""
    (ours, structure), (theirs, expected) = pytree.tree_flatten(ours), pytree.tree_flatten(theirs)
    assert structure == expected
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape, a.is_contiguous()) == (b.dtype, b.shape, True)
        assert torch.equal(a.view(-1).view(torch.uint8).cpu(), b.view(-1).view(torch.uint8).cpu())


def assert_among(batch, everything):
    """Each row is the one that an unshared buffer, which evicts nothing, has under its key."""
    rows = everything.contents()
    keys, order = rows.key.sort()
    at = order[torch.searchsorted(keys, batch.key.to(keys.device))]
    expected = pytree.tree_map(lambda tensor: tensor[at], rows)
    expected.weight = batch.weight
    assert_same(batch, expected)
