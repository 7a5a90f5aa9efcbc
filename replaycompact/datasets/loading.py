"""Checking a dataset against a buffer, and then writing it there a piece at a time.

A dataset that fits the free room is stored whole, and a larger one is thinned by the buffer's
policy as it comes. With shared frames the frames must fit too, and short episodes take more of
them, so `KeepAll` counts them first, and `from_dataset` raises its default capacity until they fit.

After Ctrl-C, the part of the dataset that was stored has its episodes closed. Other threads' calls
wait until it is done. Arrays are read about 16 MiB at a time. Beside that, loading holds about 10
bytes a step for flags and indices, and of a Minari dataset one episode for each env.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base import nest
from ..base.versions import add_note
from ..core import transitions
from ..core.buffer import BaseBuffer, intake_of
from ..core.collector import write_whole
from ..core.intake import TransitionIntake
from ..frames.codec import FrameCodec
from ..store.keep_all import FullError
from ..store.layout import Layout
from . import source as sources
from .episodes import EpisodeSource
from .flat import FlatSource
from .frames import frames_needed, free_frames
from .source import Indices, Source
from .split import split

Pieces = Iterator[tuple[dict[str, Any], Tensor]]


def options_like(like: Any) -> dict[str, Any]:
    """The constructor's options that make a buffer's batches join those of `like`."""
    if not isinstance(like, BaseBuffer) or not isinstance(intake_of(like), TransitionIntake):
        raise TypeError(f"like is a {type(like).__name__}. Pass an rc.ReplayBuffer, or None.")
    devices = {"device": like.device, "sample_device": like.sample_device}
    return devices | dict(intake_of(like).settings._asdict())


def load(
    intake: TransitionIntake,
    dataset: Any,
    *,
    new: bool = False,
    like: TransitionIntake | None = None,
    resize: bool = False,
) -> None:
    """Add a whole dataset. Hold the store's lock.

    Args:
        new: The buffer is dropped if this fails, so the data need not be read once just to check.
        like: Has the fields to take, if the buffer is new.
        resize: Give the new buffer the least capacity that holds the dataset.
    """
    store = intake.store
    store.refuse_capture("A dataset is read on the host", "Add it")
    store.recover()
    with ExitStack() as cleanup:
        source = _open(dataset, cleanup)
        first = source.read(np.zeros((1, 1), np.int64))
        layout = _layout(first, like or intake, intake.settings.storage_dtypes)
        # A row takes the memory of its arrays as they are read, or as they are cast.
        read = sum(array.nbytes for array in nest.flatten(nest.spec_of("", first), "", first))
        size = sources.PIECE_BYTES // max(read, layout.row_bytes)
        total = int(source.ends[-1])

        if resize:
            store.resize(math.ceil(total / store.envs) * store.envs)
        free = _free_slots(intake)
        if store.keeps_all and total > free.sum():
            raise ValueError(
                f"The dataset has {total:,} transitions, but the buffer keeps all its rows and has "
                f"room for {free.sum():,}. "
                + _remedy(intake, math.ceil((total - free.sum()) / store.envs), new)
            )
        edges = split(source.ends, free)
        if isinstance(codec := store.codec, FrameCodec) and (store.keeps_all or resize):
            pieces = _checked(intake, layout, _pieces(source, edges, size))
            needed = frames_needed(pieces, codec.stored_layout(layout), codec.frames)
            if (short := int((needed - free_frames(store, codec)).max())) > 0:
                slots = math.ceil((short + 1) / codec.frames.frames_per_row)
                if not resize:
                    raise ValueError(
                        f"The dataset needs {short:,} more shared frames than an env has free, and "
                        f"the buffer keeps all its rows. {_remedy(intake, slots, new)}"
                    )
                store.resize(store.state.capacity + slots * store.envs)
        elif not new:
            # As one stretch, since reading in order is fastest.
            for _ in _checked(intake, layout, _pieces(source, np.array([0, total]), size)):
                pass

        if not intake.fixed:
            intake.define(layout, fixed=True)
        if new or not (isinstance(codec, FrameCodec) and codec.frames.max_bytes):
            _write(intake, _pieces(source, edges, size), new)
        else:
            _write_or_undo(intake, _pieces(source, edges, size))


def _open(dataset: Any, cleanup: ExitStack) -> Source:
    source: Source
    if hasattr(dataset, "iterate_episodes"):
        source = EpisodeSource(dataset)
    elif isinstance(dataset, Mapping) or nest.is_tensordict(dataset):
        source = FlatSource(dataset, cleanup)
    else:
        named = isinstance(dataset, str | os.PathLike)
        raise TypeError(
            f"source is {repr(dataset) if named else f'a {type(dataset).__name__}'}. Pass a dict "
            "of [steps, ...] arrays, or what numpy.load, h5py.File or minari.load_dataset returns."
        )
    if not len(source.ends):
        raise ValueError(
            "The dataset has no transitions. Pass at least one step with its next observation."
        )
    return source


def _layout(
    first: dict[str, Any], model: TransitionIntake, storage_dtypes: Mapping[str, torch.dtype]
) -> Layout:
    """The fields that `model` has so far, and otherwise those of the dataset's `first` row."""
    own = transitions.layout_of({"extras": None} | first, 2, {})
    values = transitions.examples(own, 2)
    if model.store.layout is not None:
        known = transitions.examples(model.store.layout.served, 2)
        values = known if model.fixed else known | {"extras": values["extras"]}
    layout = transitions.layout_of(values, 2, storage_dtypes)
    given, wanted = ({c.name: list(c.shape) for c in each.columns} for each in (own, layout))
    for name in (*wanted, *given):
        if given.get(name) != wanted.get(name):
            ours, theirs = (
                f"{name} of shape {shapes[name]}" if name in shapes else f"no {name}"
                for shapes in (given, wanted)
            )
            raise ValueError(
                f"The dataset's steps have {ours}, but the buffer's rows have {theirs}. Pass a "
                f"dataset whose fields are the buffer's: {wanted}."
            )
    return layout


def _free_slots(intake: TransitionIntake) -> Indices:
    """In each lane, once the steps that wait for their n-step returns are stored."""
    state = intake.store.state
    taken = state.lengths if intake.collector is None else state.lengths + intake.collector.counts
    return (state.slots - taken.cpu().numpy().astype(np.int64)).clip(0)


def _remedy(intake: TransitionIntake, more_slots: int, new: bool) -> str:
    capacity = intake.store.state.capacity + more_slots * intake.store.envs
    return "Leave capacity out, for an exact fit." if new else f"Call resize({capacity}) first."


def _pieces(source: Source, edges: Indices, size: int) -> Pieces:
    """About `size` rows at a time: the next of every stretch, and a mask of those that it has."""
    starts, stops = edges[:-1, None], edges[1:, None]
    longest, steps = int(np.diff(edges).max()), max(size // len(starts), 1)
    for done in range(0, longest, steps):
        rows = starts + np.arange(done, min(done + steps, longest))
        values = source.read(np.minimum(rows, (stops - 1).clip(0)))
        cut = (rows == stops - 1) & ~values["terminated"].numpy()
        values["truncated"] = torch.from_numpy(values["truncated"].numpy() | cut)
        yield values, torch.from_numpy(rows < stops)


def _checked(
    intake: TransitionIntake, layout: Layout, pieces: Pieces
) -> Iterator[tuple[list[Tensor], Tensor]]:
    """Each piece's columns as they will be stored. This refuses all that `extend` would."""
    for values, mask in pieces:
        named = {name: values.get(name) for name in transitions.ARGUMENTS}
        try:
            columns = layout.sources(named, mask.shape, torch.device("cpu"))
            intake.check_rewards(columns[-1], mask)
        except (TypeError, ValueError) as error:
            raise type(error)(f"The dataset's {error}") from None
        yield columns, mask


def _write_or_undo(intake: TransitionIntake, pieces: Pieces) -> None:
    """Whether frames fit `max_bytes` shows only as they are compressed, so this is a trial."""
    store = intake.store
    assert store.layout is not None
    # The episodes before a dataset are closed by marking stored rows, which a trial does not undo.
    truncated = store.packed_rows[:, store.layout.places[transitions.TRUNCATED][0]]
    newest = store.find(store.newest_keys())
    before = truncated[newest]
    try:
        write_whole(store, intake.collector, sys.maxsize, _write, intake, pieces, False)
    except FullError:
        truncated[newest] = before
        raise


def _write(intake: TransitionIntake, pieces: Pieces, new: bool) -> None:
    intake.end_episodes(None)
    try:
        for values, mask in pieces:
            # Unless a write has a mask, the store keeps room for n-step rows that may never come,
            # and would compact a lane that the dataset only just fits.
            plain = intake.collector is None and mask.numpy().all()
            arguments = [values.get(name) for name in transitions.ARGUMENTS]
            intake.extend(arguments, None, None if plain else mask)
    except BaseException as error:
        if not new:
            intake.end_episodes(None)
            add_note(error, "Part of the dataset may have been added. Its episodes are closed.")
        raise
