"""Copies of a buffer in other processes, files that were packed again, and settings."""

import multiprocessing
import os
import pickle
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import replaycompact as rc


def numbered(kind=rc.ReplayBuffer):
    buffer, steps = kind(1000, priority=rc.Uniform(), seed=0), torch.arange(1000.0)[None]
    buffer.extend(steps, steps, steps, steps, steps < 0)
    return buffer


class Batches(IterableDataset):
    def __init__(self, seed=None):
        self.buffer, self.seed = numbered(), seed

    def __iter__(self):
        if self.seed is not None:
            self.buffer.reseed(self.seed)
        return (tuple(self.buffer.sample(8).obs.tolist()) for _ in range(2))


def epochs(dataset, count=2, **options):
    generator = torch.Generator().manual_seed(0)
    options |= {"multiprocessing_context": "fork", "generator": generator, "collate_fn": tuple}
    loader = DataLoader(dataset, batch_size=None, num_workers=2, **options)
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_and_epochs_draw_their_own_batches_reproducibly():
    batches = epochs(Batches())
    assert len(set(batches)) == len(set(epochs(Batches(), persistent_workers=True))) == 8
    assert batches == epochs(Batches())
    assert set(epochs(Batches(seed=5), 1)) == set(Batches(seed=5))


class Loaded(IterableDataset):
    def __init__(self, path):
        self.path = path

    def __iter__(self):
        yield rc.ReplayBuffer.load(self.path).sample(8).obs.tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_that_load_one_file_draw_their_own_batches(tmp_path):
    numbered().save(tmp_path / "buffer")
    assert len(set(epochs(Loaded(tmp_path / "buffer")))) == 4


def test_a_spawned_process_takes_a_buffer_as_an_argument():
    # Its target must be importable there, which a test's own module is not.
    code = "import sys; sys.exit(len(buffer) // 100 + int(buffer.contents().obs[7]))"
    child = multiprocessing.get_context("spawn").Process(
        target=exec, args=(code, {"buffer": numbered()})
    )
    child.start()
    child.join()
    assert child.exitcode == 17


@pytest.mark.parametrize("inside", [".", "buffer"])
def test_a_checkpoint_that_was_unzipped_and_zipped_again_loads(tmp_path, inside):
    buffer = numbered()
    buffer.save(tmp_path / "saved.zip")
    shutil.unpack_archive(tmp_path / "saved.zip", tmp_path / "open" / inside)
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path / "open")
    assert os.path.getsize(again) < buffer.contents().obs.nbytes * 8
    assert torch.equal(rc.ReplayBuffer.load(again).sample(50).obs, buffer.sample(50).obs)


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("alpha", "priority="), ("capacity", "resize"), ("seed", "reseed"), ("gamma", "Returns")],
)
@pytest.mark.parametrize("buffer", [rc.ReplayBuffer(8), rc.SequenceBuffer(8, 2, 0)])
def test_assigning_a_setting_names_the_call_to_use(buffer, name, remedy):
    with pytest.raises(AttributeError, match=f"{name} of a .*{remedy}"):
        setattr(buffer, name, 1)


class Annealed(rc.ReplayBuffer):
    pass


def test_a_subclass_may_keep_its_own_attributes_by_those_names():
    buffer = numbered(Annealed)
    buffer.alpha, buffer.beta = 0.3, 0.5
    assert pickle.loads(pickle.dumps(buffer)).alpha == 0.3


def test_a_policys_shares_can_be_assigned_and_still_load(tmp_path):
    buffer = numbered()
    with pytest.raises(ValueError, match=r"fraction is 1\.5"):
        buffer.retention.fraction = 1.5
    buffer.retention.fraction = torch.tensor(0.125)  # below its `recent`
    buffer.save(tmp_path / "buffer")
    for twin in (
        buffer,
        rc.ReplayBuffer.load(tmp_path / "buffer"),
        pickle.loads(pickle.dumps(buffer)),
    ):
        twin.add([1000.0], [0.0], [0.0], [0.0], [False])
        assert twin.contents().obs.tolist() == list(range(875, 1001))


@pytest.mark.parametrize(
    "wrap",
    [
        rc.BackgroundWriter,
        lambda buffer: rc.Prefetcher(buffer, 2),
        lambda buffer: rc.Slices(buffer, 2),
        lambda buffer: rc.Mix([buffer], [1]),
    ],
)
def test_beta_assigned_to_a_wrapper_is_pointed_to_the_buffer(wrap):
    with pytest.raises(AttributeError, match="buffer's own beta"):
        wrap(rc.ReplayBuffer(8, retention=rc.KeepNewest())).beta = 1


def ring():
    buffer, steps = rc.ReplayBuffer(1000, retention=rc.KeepNewest()), torch.arange(1000.0)[None]
    obs = {"achieved_goal": steps, "desired_goal": steps}
    buffer.extend(obs, steps, steps, obs, steps < 0)
    return buffer


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (rc.BackgroundWriter, "buffer depth"),
        (lambda buffer: rc.Prefetcher(buffer, 2), "buffer batch_size depth"),
        (lambda buffer: rc.Slices(buffer, 2), "length across_episodes pad fields"),
        (lambda buffer: rc.Hindsight(buffer, print), "achieved desired"),
    ],
)
def test_a_wrappers_own_arguments_cannot_be_assigned(wrap, names):
    wrapper = wrap(ring())
    for name in names.split():
        with pytest.raises(AttributeError, match=f"{name} .*Make a new {type(wrapper).__name__}"):
            setattr(wrapper, name, 1)


@pytest.mark.parametrize("policy", [rc.KeepNewest, rc.KeepAll])
@pytest.mark.parametrize("name", ["fraction", "recent", "run", "half_life"])
def test_a_policy_that_ranks_nothing_takes_no_settings(policy, name):
    with pytest.raises(AttributeError, match=f"{name} cannot be set.*KeepTop"):
        setattr(policy(), name, 0.5)


class Keys(IterableDataset):
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        yield self.sampler.sample(8).key.view(-1).tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda buffer: rc.Slices(buffer, 2),
        lambda buffer: rc.Returns(buffer, 2, 0.5),
        lambda buffer: rc.Hindsight(buffer, lambda achieved, desired, rows: achieved),
        lambda buffer: rc.Mix([buffer, ring()]),
    ],
)
def test_workers_and_epochs_draw_their_own_batches_from_a_sampler(wrap):
    assert len(set(epochs(Keys(wrap(ring()))))) == 4
