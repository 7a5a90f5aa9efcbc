"""`FlatSource`: a mapping of `[steps, ...]` arrays, with the episodes end to end.

Rewards and flags may be `[steps]` or `[steps, 1]`. Flags may have any dtype, but only the values 0
and 1. Without next observations, a terminated step repeats its own, and has discount 0.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from ..base import nest
from . import arrays, npz, source
from .source import Indices, map_arrays

# For each argument of `extend`: our name, D4RL's, and Minari's.
NAMES = {
    "obs": ("obs", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "next_obs": ("next_obs", "next_observations"),
    "terminated": ("terminated", "terminals", "terminations"),
    "truncated": ("truncated", "timeouts", "truncations"),
    "extras": ("extras",),
}
# These mark ends of either kind, so they are of use only beside `terminated`.
_DONES = ("done", "dones")
# Names that look like a flag's, once they are in lower case and have only their letters.
_LOOKALIKES = {
    "terminated": r"(is)?(term|terminal|terminate|terminated|termination)s?(flags?)?",
    "truncated": r"(is|timelimit)?(trunc|truncate|truncated|truncation|timed?out|timelimit)s?"
    r"(flags?)?",
    "done": r"(is)?dones?(float|flags?)?|is(first|last)|episode(start|end)s?",
}
# With fewer steps than this, it may well be that most of them end an episode.
_FEWEST_TO_WARN = 8


class FlatSource:
    """A `Source`. It keeps the flags in memory, and reads the rest when it is asked."""

    def __init__(self, mapping: Mapping[Any, Any], cleanup: ExitStack) -> None:
        keys = list(mapping.keys())
        self._names = names = _names_in(keys)
        names |= {name: name for name in _DONES if name in keys}
        self._fields = fields = {
            field: map_arrays(arrays.checked, name, _entry(mapping, keys, name, cleanup))
            for field, name in names.items()
        }
        arrays.require_scalars(names["reward"], fields["reward"])
        steps = fields["reward"].shape[0]
        for field in fields:
            for path, array in self._arrays(field):
                if array.shape[0] != steps:
                    raise ValueError(
                        f"The dataset's {path} has {array.shape[0]:,} steps, but its "
                        f"{names['reward']} has {steps:,}. Pass arrays of equal length."
                    )
        terminated, truncated = (
            arrays.flags(names[flag], fields.pop(flag)) if flag in names else np.zeros(steps, bool)
            for flag in ("terminated", "truncated")
        )
        for name in _DONES:
            if name in fields:
                truncated |= arrays.flags(name, fields.pop(name)) & ~terminated
        if "next_obs" in names:
            self._require_alike()
            if "truncated" not in names:
                unmarked = ~(terminated | truncated)
                resets = self._resets(steps) & unmarked
                self._warn_if_most(int(resets.sum()), int(unmarked[:-1].sum()))
                truncated |= resets
        truncated[-1:] |= ~terminated[-1:]

        self._steps: Indices | None = None  # of each transition, if some steps make none
        if "next_obs" not in names:
            left_out = truncated & ~terminated
            truncated[:-1] |= left_out[1:] & ~terminated[:-1]
            self._steps = np.flatnonzero(~left_out)
            terminated, truncated = terminated[self._steps], truncated[self._steps]
        self._flags = {"terminated": terminated, "truncated": truncated}
        self.ends: Indices = np.flatnonzero(terminated | truncated) + 1

    def read(self, rows: Indices) -> dict[str, Any]:
        steps = rows if self._steps is None else self._steps[rows]
        values = {field: self._take(field, steps) for field in self._fields}
        flags = {name: flags[rows] for name, flags in self._flags.items()}
        if "next_obs" not in values:
            # A terminated step is followed by another episode, so it repeats its own observation.
            values["next_obs"] = self._take("obs", steps + ~flags["terminated"])
        return values | {name: torch.from_numpy(flag) for name, flag in flags.items()}

    def _take(self, field: str, steps: Indices) -> Any:
        name, value = self._names[field], self._fields[field]
        return map_arrays(lambda path, array: arrays.take(path, array, steps), name, value)

    def _arrays(self, field: str) -> list[tuple[str, Any]]:
        name, value = self._names[field], self._fields[field]
        spec = nest.spec_of(name, value)
        return list(zip(nest.paths(spec, name), nest.flatten(spec, name, value), strict=True))

    def _require_alike(self) -> None:
        before, after = (
            {p.removeprefix(self._names[f]): list(a.shape) for p, a in self._arrays(f)}
            for f in ("obs", "next_obs")
        )
        if before != after:
            raise ValueError(
                f"The dataset's {self._names['next_obs']} has shape {after.get('', after)}, but "
                f"its {self._names['obs']} has {before.get('', before)}. Pass them alike."
            )

    def _warn_if_most(self, resets: int, steps: int) -> None:
        if steps >= _FEWEST_TO_WARN and 2 * resets > steps:
            warnings.warn(
                f"In {resets:,} of the dataset's {steps:,} steps with no end flag, "
                f"{self._names['next_obs']} differs from the following {self._names['obs']}. Each "
                "is taken for a reset and truncated, so n-step returns and slices stop there. If "
                "the steps are in order, pass the time limits as 'timeouts', all 0 if there are "
                "none. If they are shuffled, pass 'timeouts' of all 1.",
                RuntimeWarning,
                stacklevel=6,  # the caller of `add_dataset` or `from_dataset`
            )

    def _resets(self, steps: int) -> NDArray[np.bool_]:
        """Where the following step does not start from this one's next observation.

        D4RL's `qlearning_dataset` drops the time limits' flags, and nothing else shows those ends.
        """
        resets = np.zeros(steps, bool)
        size = sum(arrays.step_bytes(array) for _, array in self._arrays("obs"))
        size = max(source.PIECE_BYTES // (2 * size), 1)
        for start in range(0, steps - 1, size):
            some = np.arange(start, min(start + size, steps - 1))[None]
            reached, begun = self._take("next_obs", some), self._take("obs", some + 1)
            spec = nest.spec_of("obs", begun)
            sides = (nest.flatten(spec, "obs", side) for side in (reached, begun))
            for a, b in zip(*sides, strict=True):
                if a.dtype != b.dtype:  # one of the two may have been rounded
                    narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
                    a, b = a.to(narrow), b.to(narrow)
                if (differs := a != b).any():
                    differs &= ~(a.isnan() & b.isnan())
                    resets[some[0]] |= differs.reshape(some.size, -1).any(1).numpy()
        return resets


def _names_in(keys: list[Any]) -> dict[str, str]:
    """The name that the dataset has for each field."""
    present, names = {key.partition("/")[0] for key in keys if isinstance(key, str)}, {}
    for field, known in NAMES.items():
        if len(found := [name for name in known if name in present]) > 1:
            raise ValueError(f"The dataset has both {found[0]!r} and {found[1]!r}. Pass only one.")
        if found:
            names[field] = found[0]
    listed = f"Its keys are {keys[:20]}{' and more' * (len(keys) > 20)}"
    for field in ("obs", "action", "reward"):
        if field not in names:
            raise ValueError(
                f"The dataset has no {NAMES[field][1]}. {listed}. Pass them as {_either(field)}."
            )
    if "terminated" not in names and (dones := sorted(present.intersection(_DONES))):
        raise ValueError(
            f"The dataset's end flag is {dones[0]!r}, which may or may not include time limits. "
            f"Pass true ends as {_either('terminated')}, and time limits as {_either('truncated')}."
        )
    _refuse_lookalikes(present, names)
    if "terminated" not in names and "truncated" not in names:
        raise ValueError(
            f"The dataset has no end flag, so its episodes would be joined. {listed}. Pass true "
            f"ends as {_either('terminated')}, and time limits as {_either('truncated')}."
        )
    return names


def _refuse_lookalikes(present: set[str], names: dict[str, str]) -> None:
    """Refuse an entry that seems to hold a missing flag, since its ends would be lost."""
    missing = [flag for flag in ("terminated", "truncated") if flag not in names]
    if "truncated" in missing and present.isdisjoint(_DONES):
        missing.append("done")
    for name in sorted(present):
        letters = re.sub("[^a-z]", "", name.lower())
        if any(re.fullmatch(_LOOKALIKES[flag], letters) for flag in missing):
            raise ValueError(
                f"The dataset's {name!r} seems to mark episodes, but is not read under that name. "
                f"Pass true ends as {_either('terminated')}, and time limits as "
                f"{_either('truncated')}. If it means something else, leave it out."
            )


def _either(field: str) -> str:
    return " or ".join(map(repr, NAMES[field]))


def _entry(mapping: Mapping[Any, Any], keys: list[Any], name: str, cleanup: ExitStack) -> Any:
    """One field's arrays. Keys such as `observations/arm` make a dict, which a file cannot hold."""
    if name in keys:
        if isinstance(mapping, NpzFile):
            return npz.open_array(mapping, name, cleanup)
        return _plain(mapping[name])
    inside = [key for key in keys if isinstance(key, str) and key.startswith(f"{name}/")]
    parts = dict.fromkeys(key[len(name) + 1 :].partition("/")[0] for key in inside)
    return {part: _entry(mapping, keys, f"{name}/{part}", cleanup) for part in parts}


def _plain(value: Any) -> Any:
    """With dicts for HDF5's groups and for TensorDicts."""
    if isinstance(value, Mapping) or nest.is_tensordict(value):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_plain, value))
    return value
