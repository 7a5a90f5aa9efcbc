"""Interquartile means, their bootstrap intervals, and the study's rule for the default."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .study import ARMS, CANDIDATES, CHOOSING, LARGE, RING, TRIALS, Results

RESAMPLES, MATCH = 10_000, 0.05


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 if clearly above zero, -1 if clearly below, and otherwise 0."""
        return (self.low > 0) - (self.high < 0)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def iqm(values: NDArray) -> NDArray:
    """The mean of the middle half, along the first axis."""
    cut = len(values) // 4
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def resampled(values: NDArray, rng: np.random.Generator, count: int = RESAMPLES) -> NDArray:
    return iqm(values[rng.integers(len(values), size=(len(values), count))])


def weighted_sum(terms: Iterable[tuple[float, NDArray]]) -> Estimate:
    """A sum of weighted interquartile means, each over seeds that are resampled on their own."""
    rng, pairs = np.random.default_rng(0), list(terms)
    draws = np.sum([weight * resampled(values, rng) for weight, values in pairs], 0)
    value = sum(weight * iqm(values) for weight, values in pairs)
    return Estimate(float(value), *np.quantile(draws, [0.025, 0.975]).tolist())


def scores(results: Results, trial: str, arm: str, *, late: bool = False) -> NDArray:
    """Each seed's mean return, from 0 (untrained) to 1 (good). `late` takes the last quarter."""
    returns, (low, high) = results[trial][arm], TRIALS[trial].task.span
    start = returns.shape[1] * 3 // 4 if late else 0
    return (returns[:, start:].mean(1) - low) / (high - low)


def score(
    results: Results,
    trials: Sequence[str],
    arm: str,
    *,
    less: str | None = None,
    late: bool = False,
) -> Estimate:
    """An arm's interquartile mean, averaged over the trials, or its lead over the arm `less`."""
    signs = [(1, arm)] if less is None else [(1, arm), (-1, less)]
    return weighted_sum(
        (sign / len(trials), scores(results, trial, each, late=late))
        for trial in trials
        for sign, each in signs
    )


def arms_of(results: Results, trials: Iterable[str]) -> list[str]:
    """The arms that have run on all these trials."""
    return [arm for arm in ARMS if all(arm in results[trial] for trial in trials)]


def losses(results: Results, trials: Iterable[str], arm: str) -> list[str]:
    """The trials on which the arm is clearly worse than the prioritized ring."""
    return [trial for trial in trials if score(results, [trial], arm, less=RING).sign < 0]


def matches(results: Results, trials: Iterable[str], arm: str) -> list[str]:
    """The trials on which ten times the memory clearly helps a ring, and the arm does as well."""
    return [
        trial
        for trial in trials
        if score(results, [trial], LARGE, less=RING).sign > 0
        and score(results, [trial], arm, less=LARGE).low > -MATCH
    ]


def choose(results: Results) -> str:
    if not (trials := [trial for trial in CHOOSING if trial in results]):
        raise ValueError(f"results has {list(results)}. Choosing needs some of {list(CHOOSING)}.")
    return min(
        (arm for arm in arms_of(results, trials) if arm in CANDIDATES),
        key=lambda arm: (len(losses(results, trials, arm)), -score(results, trials, arm).value),
    )


def table(
    results: Results, trials: Iterable[str], *, less: str | None = None, late: bool = False
) -> str:
    """Scores in Markdown, an arm to a row. Differences that are clear of zero are bold."""
    trials = [trial for trial in trials if trial in results]
    columns = {trial: [trial] for trial in trials} | ({"mean": trials} if len(trials) > 1 else {})
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for arm in arms_of(results, trials):
        if arm != less:
            cells = [score(results, each, arm, less=less, late=late) for each in columns.values()]
            lines.append([arm, *(_cell(cell, difference=less is not None) for cell in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(estimate: Estimate, *, difference: bool) -> str:
    if not difference:
        return f"{estimate:.2f}"
    return f"**{estimate:+.2f}**" if estimate.sign else f"{estimate:+.2f}"
