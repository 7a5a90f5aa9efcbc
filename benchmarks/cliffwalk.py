"""Blind Cliffwalk (Schaul et al., 2016): updates until Q is learned, uniform against prioritized.

In each of n states one action leads on and the other ends the episode. Only the last step pays.
The buffer holds what all 2^n action sequences see, so a single row has a reward.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import replaycompact as rc
from replaycompact.priority import Priority

from .harness import Report, at_least

STEP_SIZE, TOLERANCE = 1 / 4, 1e-3
PRIORITIES: dict[str, Priority] = {"uniform": rc.Uniform(), "prioritized": rc.Proportional()}


def memory(n: int) -> tuple[NDArray, ...]:
    """All 2^(n+1) - 2 transitions, as `add` takes them. The right action is the state's parity."""
    state, action = np.divmod(np.repeat(np.arange(2 * n), 2 ** (n - 1 - np.arange(2 * n) // 2)), 2)
    right, last = action == state % 2, state == n - 1
    return state, action, 1.0 * (right & last), (state + 1) % n, ~right | last


def true_values(n: int) -> NDArray:
    values, states = np.zeros((n, 2)), np.arange(n)
    values[states, states % 2] = (1 - 1 / n) ** states[::-1]
    return values


def updates_to_learn(n: int, priority: Priority, seed: int) -> int:
    """Tabular Q-learning, a row at a time and unweighted, until the mean squared error is small."""
    rng, fields = np.random.default_rng(seed), memory(n)
    rows = len(fields[0])
    buffer = rc.ReplayBuffer(rows, priority=priority, gamma=1 - 1 / n, seed=seed)
    order = rng.permutation(rows)
    buffer.extend(*(field[order][None] for field in fields))

    first = rng.normal(0, 0.1, (n, 2))
    q, truth = first.tolist(), true_values(n).tolist()
    squares, updates = float(np.square(first - truth).sum()), 0
    # Uniform draws do not depend on the updates, so they can be made ahead. The strata stay wide,
    # or a draw would come close to a pass without replacement.
    uniform = isinstance(priority, rc.Uniform)
    batch = buffer.sample(size := max(rows // 16, 1) if uniform else 1)
    columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount
    td_error = torch.zeros(1)
    while True:
        drawn = zip(*(column.tolist() for column in columns), strict=True)
        for state, action, reward, next_state, discount in drawn:
            error = reward + discount * max(q[next_state]) - q[state][action]
            miss = q[state][action] - truth[state][action]
            q[state][action] += STEP_SIZE * error
            squares += (miss + STEP_SIZE * error) ** 2 - miss**2
            updates += 1
            if squares < TOLERANCE * 2 * n:
                return updates
        if not uniform:
            buffer.update_priorities(batch.key, td_error.fill_(error))
        buffer.sample(size, out=batch)


def run(report: Report) -> None:
    sizes, seeds = ((3, 6), 3) if report.small else (range(2, 15, 2), 10)
    for n in sizes:
        case, medians = f"n = {n}", {}
        for name, priority in PRIORITIES.items():
            counts = [updates_to_learn(n, priority, seed) for seed in range(seeds)]
            medians[name] = float(np.median(counts))
            report.figure(case, f"{name}: median", medians[name], "updates")
            report.figure(case, f"{name}: fewest", min(counts), "updates")
            report.figure(case, f"{name}: most", max(counts), "updates")
        ratio = medians["uniform"] / medians["prioritized"]
        report.figure(
            case, "uniform over prioritized", ratio, "x", at_least(3) if n >= 10 else None
        )


def committed() -> dict[str, dict[str, float]]:
    """The saved figures, by case and name."""
    cases = json.loads((Path(__file__).parent / "results/cpu/cliffwalk.json").read_text())["cases"]
    return {
        case: {name: figure["value"] for name, figure in entry["figures"].items()}
        for case, entry in cases.items()
    }
