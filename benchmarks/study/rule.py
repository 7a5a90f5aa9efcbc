"""The rule by which buffers are sized and the default is chosen, fixed before any choosing run.

Figures are interquartile means over seeds. Intervals are 95% bootstrap intervals, for which each
arm's seeds on each task are resampled on their own. *Clearly* means that a difference's interval
excludes 0. With few seeds such intervals are somewhat too narrow, and nothing corrects for the
number of comparisons.

1. A run's *return* is that of its training episodes, averaged in 20 equal bins of steps and then
   over the bins. Its *score* puts that on a scale where random actions have 0, and the best of the
   trial's rings, of any size, has 1. A trial in which that ring is not clearly above random actions
   was not learned: it is reported, and counts for nothing below.
2. Sizing runs only rings, on seeds of its own. *Memory matters* at a size if ten times the rows
   clearly raise the mean of the uniform and the prioritized ring, over at least four seeds, and
   raise the better of the two.
   A task gets the largest size on its ladder at which memory matters, or else the largest there.
   Its *large ring* is the ring that was better at that size, with ten times the rows.
3. In choosing and confirming, the *better ring* of a trial is whichever of the two scores higher in
   that trial. Picking it after the fact favours the rings.
4. The *share of the gap closed* is an arm's lead over the better ring, divided by the large ring's
   lead, each summed over the trials in which sizing found that memory matters.
5. A candidate is *harmful* if it is clearly worse, on any choosing trial, than the prioritized
   ring, which draws as it does and so differs only in what it keeps.
6. The choice is made among the harmless candidates and the prioritized ring itself, which is thus
   the default if every candidate is harmful. Take those that are clearly worse than the better ring
   on the fewest trials, and of those the one with the best mean score.
7. Confirming runs the choice, or if that is the ring then the candidate that would come first
   without it, on new seeds of all the tasks, half of which had no part in choosing. It does not
   change the choice. The *target* is met if there the arm is nowhere clearly worse than the better
   ring, memory matters in at least three trials, and it closes at least half of the gap.
8. Where memory matters, confirming also runs the large ring's kind with twice the rows. The arm is
   *worth* a ring of two or ten times its rows if, over those trials, it is clearly above the better
   ring of its size, and its mean score is at least that larger ring's.

One step was added after the choice had missed the target, and before the runs that it asks for. It
departs from step 7, so what it picks is the least harmful on these seeds, and is not confirmed.

9. Confirming also runs `KeepTop(half_life=1)`, which the small study had supported. If the choice
   misses the target, the default is the *least harmful* compacting arm in confirming: the one that
   is clearly worse than the better ring on the fewest trials, and then loses least on its worst.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from numpy.typing import NDArray

from ..learning.statistics import Estimate, iqm, weighted_sum
from .arms import CANDIDATES, PRIORITIZED, RINGS, enlarged, rung
from .results import Trial

BETTER, DOUBLE, LARGE = "the better ring", "the double ring", "the large ring"
TIMES = {DOUBLE: 2, LARGE: 10}
LEAST_SEEDS = 4

Trials = Mapping[str, Trial]


class Size(NamedTuple):
    """`ring` is the better one at `rows`, and `gain` is the score that 10x the rows add."""

    rows: int
    ring: str
    gain: Estimate
    matters: bool


def _best(trial: Trial, arms: Collection[str]) -> str:
    return max(arms, key=lambda arm: float(iqm(trial.returns(arm))))


def _above_random(trial: Trial) -> NDArray:
    """The best ring's returns, less that of random actions. Without rings, the best arm's."""
    rings = [arm for arm in trial.runs if arm.startswith(RINGS)]
    return trial.returns(_best(trial, rings or trial.runs)) - trial.random_return


def learned(trial: Trial) -> bool:
    return weighted_sum([(1, _above_random(trial))]).sign > 0


def counted(trials: Trials) -> dict[str, Trial]:
    return {name: trial for name, trial in trials.items() if learned(trial)}


def gapped(trials: Trials, matters: Collection[str]) -> list[Trial]:
    """Those that were learned, and in which memory matters."""
    return [trial for name, trial in counted(trials).items() if name in matters]


def scores(trial: Trial, arm: str) -> NDArray:
    """Each seed's. `arm` may also be `BETTER`, `DOUBLE` or `LARGE`."""
    if arm == BETTER:
        arm = _best(trial, RINGS)
    elif arm in TIMES:
        larger = [enlarged(ring, TIMES[arm]) for ring in RINGS]
        arm = _best(trial, [ring for ring in larger if ring in trial.runs])
    return (trial.returns(arm) - trial.random_return) / (abs(iqm(_above_random(trial))) or 1)


def combined(trials: Collection[Trial], weights: Mapping[str, float]) -> Estimate:
    """A weighted sum of arms' scores, averaged over the trials."""
    return weighted_sum(
        (weight / len(trials), scores(trial, arm))
        for trial in trials
        for arm, weight in weights.items()
    )


def lead(trials: Collection[Trial], arm: str, over: str) -> Estimate:
    """A ring has no lead over itself, so there its seeds are not resampled twice."""
    terms = [
        (sign / len(trials), scores(trial, each))
        for trial in trials
        if arm != (_best(trial, RINGS) if over == BETTER else over)
        for sign, each in [(1, arm), (-1, over)]
    ]
    return weighted_sum(terms) if terms else Estimate(0, 0, 0)


def size_at(trial: Trial, rows: int) -> Size:
    weights = {rung(ring, rows * 10): 0.5 for ring in RINGS}
    gain = combined([trial], weights | {rung(ring, rows): -0.5 for ring in RINGS})
    better = max(RINGS, key=lambda ring: float(iqm(trial.returns(rung(ring, rows)))))
    own_gain = lead([trial], rung(better, rows * 10), rung(better, rows)).value
    judged = trial.seeds >= LEAST_SEEDS and learned(trial)
    return Size(rows, better, gain, judged and gain.sign > 0 and own_gain > 0)


def size(trial: Trial, ladder: Sequence[int]) -> Size:
    sizes = [size_at(trial, rows) for rows in ladder]
    return max(sizes, key=lambda each: (each.matters, each.rows))


def losses(trials: Trials, arm: str, to: str = BETTER) -> list[str]:
    """The trials on which the arm is clearly worse."""
    return [name for name, trial in counted(trials).items() if lead([trial], arm, to).sign < 0]


def gap_closed(trials: Collection[Trial], arm: str) -> float | None:
    """None if the large ring has no lead on these trials."""
    if not trials or (gap := lead(trials, LARGE, BETTER).value) <= 0:
        return None
    return lead(trials, arm, BETTER).value / gap


def _first(trials: Trials, arms: Collection[str]) -> str:
    if not (kept := counted(trials)):
        raise ValueError("No ring learned any choosing task, so nothing can be chosen.")
    return min(
        arms, key=lambda arm: (len(losses(kept, arm)), -combined(kept.values(), {arm: 1}).value)
    )


def candidates(trials: Trials) -> list[str]:
    return [arm for arm in CANDIDATES if all(arm in trial.runs for trial in trials.values())]


def choose(trials: Trials) -> str:
    harmless = [arm for arm in candidates(trials) if not losses(trials, arm, PRIORITIZED)]
    return _first(trials, [PRIORITIZED, *harmless])


def to_confirm(trials: Trials) -> str:
    choice = choose(trials)
    return _first(trials, candidates(trials)) if choice == PRIORITIZED else choice


def least_harmful(trials: Trials) -> str:
    def harm(arm: str) -> tuple[int, float]:
        worst = min(lead([trial], arm, BETTER).value for trial in counted(trials).values())
        return len(losses(trials, arm)), -worst

    return min(candidates(trials), key=harm)


def meets_target(trials: Trials, matters: Collection[str], arm: str) -> bool:
    gaps = gapped(trials, matters)
    return not losses(trials, arm) and len(gaps) >= 3 and (gap_closed(gaps, arm) or 0) >= 0.5


def worth(trials: Collection[Trial], arm: str) -> int:
    """How many times its own rows the largest ring has that the arm matches on these trials."""
    if lead(trials, arm, BETTER).sign <= 0:
        return 1
    return max([1, *(times for ring, times in TIMES.items() if lead(trials, arm, ring).value >= 0)])
