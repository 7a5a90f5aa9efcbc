"""`BaseBuffer`: sampling, statistics and saving, which are the same whatever a row holds."""

from __future__ import annotations

import copy
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import disk
from ..base import checks, devices, inputs, operators
from ..base.versions import Self, increment_versions
from ..checkpoint import archive, settings, stores
from ..checkpoint.archive import PathLike, replacing
from ..checkpoint.settings import Choices
from ..checkpoint.snapshot import Snapshot, from_dict, parsing
from ..priority import Priority, Proportional
from ..retention import Retention
from ..store import RowStore
from ..store.layout import Layout
from ..store.protocols import Allocator
from ..store.rows import checked_seed
from ..store.stats import stats
from . import collector, compiled, serving
from .collector import Collector
from .serving import BatchTemplate, Kind, PartialBatch

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Intake(Protocol):
    """What differs between kinds of buffer: how steps become rows of the store."""

    store: RowStore

    @property
    def collector(self) -> Collector | None: ...

    @property
    def fixed(self) -> bool:
        """Whether a step has settled all the fields."""

    def unknown_layout(self) -> Layout:
        """What a buffer that has never been written serves, with no rows."""

    def describe(self) -> dict[str, Any]:
        """Its settings as plain data, for a checkpoint."""


Fields = Iterable[str] | None
OwnIntake = TypeVar("OwnIntake", bound=Intake)


def intake_of(buffer: BaseBuffer[Any, OwnIntake]) -> OwnIntake:
    """For adapters, which need more of a buffer and its store than users do."""
    return buffer._intake  # noqa: SLF001


class BaseBuffer(checks.FixedSettings, ABC, Generic[Kind, OwnIntake]):
    """A subclass makes an `Intake`, passes it to `_install`, and adds the calls that write."""

    batch_type: ClassVar[type[Any]]
    _section: ClassVar[str]  # of a checkpoint's settings, which the intake fills
    _unfixed_fields: ClassVar[tuple[str, ...]] = ()  # that may change until the intake is `fixed`
    _INSTALLED = frozenset(
        {"_intake", "_store", "_sample_device", "_handle", "_batch_template", "_batch_last_asked"}
    )

    def _install(self, intake: OwnIntake, sample_device: torch.device | str | None) -> None:
        self._intake, self._store = intake, intake.store
        self.sample_device = sample_device
        self._batch_template: BatchTemplate[Kind] | None = None
        self._batch_last_asked: tuple[Layout | None, int] = None, 0
        self._handle = operators.issue_handle(self)

    @classmethod
    @abstractmethod
    def _refuse_other_kinds(cls, snapshot: Snapshot) -> None: ...

    @classmethod
    @abstractmethod
    def _restore_intake(
        cls, snapshot: Snapshot, choices: Choices, allocator: Allocator
    ) -> OwnIntake: ...

    # Reading

    def sample(
        self,
        batch_size: int,
        *,
        beta: float | None = None,
        out: Kind | None = None,
        fields: Fields = None,
    ) -> Kind:
        """Draw rows in proportion to their priority: stratified, in random order, with replacement.

        Args:
            beta: The weights' exponent for this call, in place of `buffer.beta`.
            out: An earlier batch of this size, to fill instead of allocating a new one.
            fields: The fields to read, as `("obs", "reward")`. The rest are None.
        """
        store, served = self._store, self._sample_device
        if fields is not None and out is not None:
            raise ValueError(
                f"fields is {fields!r}, but out= takes whole rows. Leave one of them out."
            )
        if is_dynamo_compiling():
            known = None if store.layout is None else store.layout.served
            return compiled.sample(
                self._handle, self.batch_type, known, batch_size, beta, out, fields, served
            )
        size = checks.integer("batch_size", batch_size, 1, 2**30)
        with store.lock:  # or another thread could load rows of another layout meanwhile
            layout, device, targets = store.require_rows().served, store.device, None
            if fields is not None:
                part: PartialBatch[Kind] = PartialBatch(layout, fields, (size,), device)
                store.sample(part.columns, part.weight, part.key, beta)
                return part.batch(self.batch_type, served)
            if (
                out is None
                and served == device
                and (template := self._batch_template_for(layout, size))
            ):
                drawn = template.empty()
                store.sample(drawn[:-2], drawn[-2], drawn[-1], beta)
                return template.batch_of(drawn)
            if out is not None:
                targets = serving.targets_in(self.batch_type, out, layout, size, served)
            if targets is not None and served == device and not layout.narrowed:
                drawn = targets
            else:
                drawn = serving.empty(layout, size, device)
            store.sample(drawn[:-2], drawn[-2], drawn[-1], beta)
        if out is None or targets is None:
            return serving.batch_of(self.batch_type, layout, drawn, served)
        if drawn is targets:
            increment_versions(targets)
        else:
            serving.copy_into(targets, drawn)
        return out

    def _batch_template_for(self, layout: Layout, size: int) -> BatchTemplate[Kind] | None:
        """A `BatchTemplate` is made once the same batches are asked for twice running."""
        if (known := self._batch_last_asked)[0] is not layout or known[1] != size:
            self._batch_template = None
            self._batch_last_asked = layout, size
        elif self._batch_template is None and BatchTemplate.suits(layout, size):
            self._batch_template = BatchTemplate(self.batch_type, layout, size, self._store.device)
        return self._batch_template

    def get(self, keys: Any, fields: Fields = None) -> Kind:
        """The rows of `keys`, which may have any shape, with unit weights.

        Where a row is gone or its key is -1, the batch has zeros, weight 0 and key -1.

        Args:
            fields: The fields to read, as `("obs", "reward")`. The rest are None.
        """
        store = self._store
        if is_dynamo_compiling():
            known = None if store.layout is None else store.layout.served
            return compiled.get(
                self._handle, self.batch_type, known, keys, fields, self._sample_device
            )
        keys = inputs.shaped_keys(keys, store.device)
        with store.lock:
            if store.journal.owed:
                store.recover()
            if store.layout is None:
                raise ValueError("The buffer is empty, so its rows have no shapes. Add rows first.")
            part: PartialBatch[Kind] = PartialBatch(
                store.layout.served, fields, keys.shape, store.device
            )
            store.get(keys.view(-1), part.columns, part.weight, part.key)
        return part.batch(self.batch_type, self._sample_device)

    def reseed(self, seed: int) -> None:
        """Draw from now on as a new buffer with this seed would."""
        self._store.reseed(checked_seed(seed))

    def priorities(self, keys: Any) -> Tensor:
        """Each row's last |TD error|, as `[batch]` or `[batch, length]`; NaN if it is gone."""
        return devices.moved(self._store.errors(keys), self._sample_device)

    def compact(self, keep: int) -> None:
        """Evict now, down to the best `keep // num_envs` rows of each lane."""
        keep = checks.integer("keep", keep, 0, self.capacity, ", the capacity")
        self._store.evict(keep // self.num_envs, keep)

    def resize(self, capacity: int) -> None:
        """Move to new memory, keeping all that fits, or else what the retention policy values.

        The old and the new memory are both held until the move is done.
        """
        self._store.warn_of_graphs("resize")
        self._store.resize(capacity)

    def contents(self) -> Kind:
        """A copy of every stored row, by env and oldest first, with unit weights."""
        with self._store.lock:
            if self._store.layout is not None:
                return BaseBuffer.get(self, self._store.stored_keys())
        layout = self._intake.unknown_layout()
        nothing = serving.empty(layout, 0, self.device)
        return serving.batch_of(self.batch_type, layout, nothing, self._sample_device)

    def chunks(self, size: int, *, fields: Fields = None) -> Iterator[Kind]:
        """`contents()`, at most `size` rows at a time. The buffer may be used in between."""
        layout = self._store.layout or self._intake.unknown_layout()
        return self._read(checks.integer("size", size, 1), serving.chosen(layout, fields))

    def _read(self, size: int, fields: Fields) -> Iterator[Kind]:
        keys = self._store.stored_keys()
        for part in keys.split(size) if len(keys) else ():
            with self._store.lock:
                left = part[self._store.find(part) >= 0]
                batch = BaseBuffer.get(self, left, fields)
            if len(left):
                yield batch

    def stats(self) -> dict[str, float]:
        """Fill, counters and quantiles, as flat numbers to log. This reads every row's error."""
        return stats(self._store)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the rows' age against their priority, on `ax` or a new figure. Needs matplotlib."""
        from .plot import plot

        return plot(self._store, ax)

    # Saving

    def save(self, path: PathLike) -> None:
        """Write everything to one file. It replaces `path` only once it is whole and on disk.

        Other threads' calls wait while the rows are written. Missing folders are made.
        """
        with replacing(path) as file, self._store.lock:
            archive.write(file, self._capture())

    @classmethod
    def load(
        cls,
        path: PathLike,
        *,
        device: torch.device | str | None = None,
        sample_device: torch.device | str | None = None,
        retention: Retention | None = None,
        backend: str | None = None,
        seed: int | None = None,
        folder: PathLike | None = None,
    ) -> Self:
        """The buffer that `save` wrote, which goes on exactly as that one would have.

        Args:
            device: Where to keep the rows, in place of the saved device. `sample_device` and
                `backend` then follow it, unless you pass them too.
            retention: A policy in place of the saved one. Your own must be passed again, since
                the file holds no code.
            seed: For draws of its own, as each of several ranks that load one file needs.
            folder: Keep the rows in scratch files there. A checkpoint does not record one.
        """
        buffer, choices = cls.__new__(cls), Choices(device, sample_device, backend, retention)
        with archive.read(path) as snapshot:
            buffer._restore(snapshot, choices, disk.allocator_for(folder))  # noqa: SLF001
        if seed is not None:
            buffer.reseed(seed)
        return buffer

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything, as plain data and CPU tensors, for `torch.save`."""
        with self._store.lock:
            return stores.state_dict(self._store, self._capture())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Become the saved buffer, settings and capacity included. A failure changes nothing.

        This buffer keeps its devices, its folder, its back end, and a retention policy of your own.
        """
        with self._store.lock:
            self._store.warn_of_graphs("load_state_dict")
            self._store.journal.refuse_reentry()
            store, snapshot = self._store, from_dict(state_dict)
            self._refuse_other_kinds(snapshot)
            self._refuse_unlike(snapshot)
            intake = self._restore_intake(snapshot, stores.choices_of(store), store.allocator)
            saved, fixed = intake.store, intake.fixed and self._intake.fixed
            stores.check_alike(store, saved, ignore=() if fixed else self._unfixed_fields)
            intake.store = store
            # The saved store's journal becomes this one's, with whatever it still owes.
            saved.journal.finish(
                lambda: store.become(saved), lambda: self._install(intake, self._sample_device)
            )

    def _refuse_unlike(self, snapshot: Snapshot) -> None:
        """Refuse a state dict of this kind of buffer that this one could not go on from."""

    def _capture(self) -> Snapshot:
        """Hold the store's lock from now until the snapshot has been read."""
        store, snapshot = self._store, stores.capture(self._store)
        served = None if self._sample_device == store.device else str(self._sample_device)
        snapshot.settings[self._section] = self._intake.describe() | {"sample_device": served}
        if self._intake.collector is not None:
            collector.capture(snapshot, store, self._intake.collector)
        return snapshot

    def _restore(self, snapshot: Snapshot, choices: Choices, allocator: Allocator) -> None:
        self._refuse_other_kinds(snapshot)
        with parsing(snapshot.origin):
            saved = snapshot.settings[self._section]["sample_device"]
        served = settings.served_on(snapshot.origin, choices, saved)
        self._install(self._restore_intake(snapshot, choices, allocator), served)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        served = None if self._sample_device == self._store.device else self._sample_device
        held = {
            "state": BaseBuffer.state_dict(self),
            "retention": self._store.retention,
            "backend": settings.chosen_backend(self._store.backend, self._store.device),
            "folder": disk.folder_of(self._store),
            # Tensors stand for the devices, so that torch.load's map_location moves the buffer.
            "device": torch.empty(0, device=self._store.device),
            "sample_device": None if served is None else torch.empty(0, device=served),
        }
        if get_spawning_popen() is not None:
            # torch would pass the tensors as shared files, and close those before the child starts.
            held = {"pickled": pickle.dumps(held, pickle.HIGHEST_PROTOCOL)}
        return held, self._attached()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        held, attached = state
        held = pickle.loads(held["pickled"]) if "pickled" in held else held
        snapshot, device = from_dict(held["state"]), held["device"].device
        moved = torch.device(snapshot.settings["store"]["device"]).type != device.type
        served = None if held["sample_device"] is None else held["sample_device"].device
        choices = Choices(device, served, None if moved else held["backend"], held["retention"])
        folder = disk.unpickled_folder(held.get("folder"), device)
        self._restore(snapshot, choices, disk.allocator_for(folder))
        vars(self).update(attached)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Straight from store to store, where the pickling protocol would make two more copies.
        memo[id(self)] = twin = type(self).__new__(type(self))
        with self._store.lock:
            policy = copy.deepcopy(self._store.retention, memo)
            choices = Choices(self._store.device, self._sample_device, self._store.backend, policy)
            allocator = disk.allocator_for(disk.folder_of(self._store))
            twin._restore(self._capture(), choices, allocator)  # noqa: SLF001
        vars(twin).update(copy.deepcopy(self._attached(), memo))
        return twin

    def _attached(self) -> dict[str, Any]:
        """The attributes that a subclass or a user has added."""
        return {name: value for name, value in vars(self).items() if name not in self._INSTALLED}

    # Settings

    @property
    def nbytes(self) -> int:
        """All the memory and files held, including the room for transitions that are yet to come.

        That room counts from the first `add`, or from `from_env`. Compressed frames add to it.
        """
        held = self._intake.collector.arrays().values() if self._intake.collector else ()
        return self._store.nbytes + sum(array.nbytes for array in held)

    def _described(self) -> str:
        """The part of a `repr` that every kind of buffer has."""
        megabytes, priority = self.nbytes / 1e6, self.priority
        if isinstance(priority, Proportional):
            priority = replace(priority, beta=self.beta)
        folder = "" if (path := disk.folder_of(self._store)) is None else f", folder={path!r}"
        return (
            f"{megabytes:{',.1f' if megabytes >= 1 else '.2g'}} MB, num_envs={self.num_envs}, "
            f"device='{self.device}', backend={self.backend!r}, priority={priority}, "
            f"retention={self.retention}{folder}"
        )

    def __len__(self) -> int:
        return len(self._store)

    @property
    def beta(self) -> float:
        """The importance weights' exponent. Assign to it to anneal. It stays 0 for unit weights."""
        return self._store.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self._store.set_beta(value)

    @property
    def sample_device(self) -> torch.device:
        """Where batches are served. Assign None for the store's own device."""
        return self._sample_device

    @sample_device.setter
    def sample_device(self, value: torch.device | str | None) -> None:
        chosen = self.device if value is None else value
        self._sample_device = devices.resolve("sample_device", chosen)

    @property
    def capacity(self) -> int:
        """The most transitions or windows that it can hold. `resize` changes it."""
        return self._store.state.capacity

    @property
    def num_envs(self) -> int:
        """The envs that each `add` takes a step from."""
        return self._store.envs

    @property
    def device(self) -> torch.device:
        """Where the transitions are kept."""
        return self._store.device

    @property
    def backend(self) -> str:
        """Whose kernels run: `"triton"`, `"numba"` or `"torch"`."""
        return self._store.backend

    @property
    def priority(self) -> Priority:
        """The rule for drawing, as it was given. `buffer.beta` is the exponent now in use."""
        return self._store.priority

    @property
    def retention(self) -> Retention:
        """The policy that decides what stays when the buffer is full."""
        return self._store.retention
