"""A naive record of every step that a buffer was given, and a buffer's eventful life."""

import random

import torch

import replaycompact as rc

GAMMA = 0.9


class World:
    """Steps are numbered, and every field of a row can be told from its step's number."""

    def __init__(self, buffer, seed=0, ending=0.12, masked=0.2):
        self.buffer, self.chance = buffer, random.Random(seed)
        self.ending, self.masked = ending, masked
        self.lanes = [[] for _ in range(buffer.num_envs)]  # step numbers, in order
        self.ends = {}  # for each step: None, "terminated" or "truncated"
        self.next_number = 1

    def steps(self):
        """The arguments of one `add`."""
        numbers, ends, mask = [], [], []
        for lane in self.lanes:
            numbers.append(number := self.next_number)
            self.next_number += 1
            ended = self.chance.random() < self.ending
            ends.append(self.chance.choice(["terminated", "truncated"]) if ended else None)
            mask.append(self.chance.random() >= self.masked)
            if mask[-1]:
                lane.append(number)
                self.ends[number] = ends[-1]
        number = torch.tensor(numbers)
        return {
            "obs": observation(number, 0),
            "action": number,
            "reward": reward_of(number),
            "next_obs": observation(number, 0.5),
            "terminated": torch.tensor([end == "terminated" for end in ends]),
            "truncated": torch.tensor([end == "truncated" for end in ends]),
            "mask": torch.tensor(mask),
            "td_error": torch.tensor([self.chance.random() + 0.1 for _ in ends]),
        }

    def add(self, count=1):
        for _ in range(count):
            self.buffer.add(**self.steps())
        return self

    def extend(self, count):
        steps = [self.steps() for _ in range(count)]
        self.buffer.extend(**torch.utils._pytree.tree_map(lambda *x: torch.stack(x, 1), *steps))

    def abandon(self):
        mask = [self.chance.random() < 0.5 for _ in self.lanes]
        stored = set(self.stored())
        self.buffer.end_episodes(torch.tensor(mask))
        for lane, chosen in zip(self.lanes, mask, strict=True):
            if chosen and lane and lane[-1] in stored:
                self.ends[lane[-1]] = self.ends[lane[-1]] or "truncated"

    def rewrite_a_flag(self):
        rows = self.buffer.contents()
        i, flag = self.chance.randrange(len(rows)), self.chance.random() < 0.5
        flags = {"terminated": torch.tensor([flag]), "truncated": torch.tensor([False])}
        self.buffer.update(rows.key[i : i + 1], **flags)
        self.ends[int(rows.action[i])] = "terminated" if flag else None

    def something_happens(self):
        buffer, chance = self.buffer, self.chance
        slots, event = buffer.capacity // buffer.num_envs, chance.random()
        if event < 0.5 or not len(buffer):
            self.add(chance.randint(1, 4))
        elif event < 0.65:
            self.extend(chance.choice([2, 7, slots + 3]))
        elif event < 0.78:
            self.abandon()
        elif event < 0.84:
            self.rewrite_a_flag()
        elif event < 0.89:
            buffer.compact(chance.randint(buffer.capacity // 3, buffer.capacity))
        elif event < 0.94:
            buffer.resize(buffer.num_envs * chance.randint(12, 40))
        else:
            saved = buffer.state_dict()
            flags = torch.ones(buffer.num_envs, dtype=torch.bool)
            lost = torch.zeros(buffer.num_envs, dtype=torch.int64)
            buffer.add(observation(lost, 0), lost, reward_of(lost), observation(lost, 0.5), flags)
            buffer.load_state_dict(saved)
        while not len(buffer):
            self.add()

    def stored(self):
        return self.buffer.contents().action.tolist()

    def stretches(self, across_episodes=False):
        """For each stored step, the list of the steps of its stretch."""
        stored, found = set(self.stored()), {}
        for lane in self.lanes:
            stretch = []
            for number in lane:
                if number in stored:
                    stretch.append(number)
                    found[number] = stretch
                if number not in stored or (self.ends[number] and not across_episodes):
                    stretch = []
        return found


def observation(number, half):
    value = number[..., None] + float(half)
    goal = torch.cat([value, value + 0.25], -1)
    return {"state": value, "achieved_goal": goal, "desired_goal": -goal}


def reward_of(number):
    return (number * 37 % 101 - 50) / 7


def policies():
    return {
        "ring": {"retention": rc.KeepNewest()},
        "runs": {"retention": rc.KeepTop(0.6, 0.1, run=5)},
        "episodes": {"retention": rc.KeepRandom(0.6, 0, run="episode")},
        # These observations never repeat, so the pool runs out and evicts too.
        "frames": {"retention": rc.KeepNewest(), "frames": rc.SharedFrames(1, frames_per_row=1.6)},
        "frames-runs": {
            "retention": rc.KeepTop(run=5),
            "frames": rc.SharedFrames(1, keys=["state"], frames_per_row=1.6),
        },
    }


def life(backend, policy, seed=0):
    """A small buffer's `World`, and how many events a test can afford."""
    buffer = backend.buffer(72, num_envs=3, gamma=GAMMA, seed=seed, **policies()[policy])
    return World(buffer, seed), 2 if backend.interpreted else 90 if backend.name == "numba" else 30
