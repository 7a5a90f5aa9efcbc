"""The kinds of buffer that are compared. Each names its policy, whatever the default may be."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

import replaycompact as rc


@dataclass(frozen=True)
class Arm:
    retention: rc.Retention
    rows: int
    priority: rc.Proportional | rc.Uniform = field(default_factory=rc.Proportional)

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.retention}, {self.priority}"


class KeepTopOfEachKind(rc.Retention):
    """`KeepTop(half_life=1)`, but a row is ranked only against those of its own kind.

    Ranking by error hoards Breakout's terminal rows, even with a half-life, as `--held` shows.
    That makes dying look likelier than it is, and importance weights do not correct for it.
    Here terminal, rewarded and other rows each lose about the same share at a compaction.
    """

    def score(self, rows: rc.Rows) -> Tensor:
        slots = rows.age.shape[1]
        faded = rows.error * torch.exp2(-rows.age / slots)
        kinds = 2 * rows.terminated + (rows.reward > 0)
        at_risk = (rows.key >= 0) & (rows.age >= int(self.recent * slots))
        quantiles = torch.zeros_like(faded)
        for kind in kinds[at_risk].unique():
            alike = at_risk & (kinds == kind)
            ranks = faded[alike].argsort().argsort()
            quantiles[alike] = (ranks + 0.5) / len(ranks)
        return quantiles


UNIFORM, PRIORITIZED = RINGS = "uniform ring", "prioritized ring"
OLD_DEFAULT, FALLBACK = "KeepTop()", "KeepTop(half_life=1)"
CANDIDATES: dict[str, rc.Retention] = {
    OLD_DEFAULT: rc.KeepTop(),
    "KeepTop(half_life=0.5)": rc.KeepTop(half_life=0.5),
    FALLBACK: rc.KeepTop(half_life=1),
    "KeepTop(half_life=2)": rc.KeepTop(half_life=2),
    "KeepRandom(half_life=1)": rc.KeepRandom(half_life=1),
    "KeepTop(half_life=1, run=4)": rc.KeepTop(half_life=1, run=4),
    "KeepTopOfEachKind()": KeepTopOfEachKind(),
}


def ring(name: str, rows: int) -> Arm:
    return Arm(rc.KeepNewest(), rows, rc.Uniform() if name == UNIFORM else rc.Proportional())


def rung(name: str, rows: int) -> str:
    """A ring's name in sizing."""
    return f"{name}, {rows} rows"


def enlarged(name: str, times: int = 10) -> str:
    return f"{name}, {times}x"
