import copy
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import replaycompact as rc
from tests.samplers.model import World

BLOCK = 1000  # the steps of source i are numbered from i * BLOCK


def source(number, steps=20, make=rc.ReplayBuffer, **options):
    world = World(make(64, **{"retention": rc.KeepNewest(), "seed": number} | options), number)
    world.next_number += number * BLOCK
    return world.add(steps).buffer


def origins(batch):
    return batch.action // BLOCK


def test_shares_are_rounded_at_random_and_shuffled():
    mix = rc.Mix([source(i) for i in range(3)], shares=[1, 2, 5])
    drawn = torch.stack([origins(mix.sample(5)) for _ in range(2000)])
    for number, share in enumerate(mix.shares):
        counts = Counter((drawn == number).sum(1).tolist())
        low, rest = divmod(5 * share, 1)
        assert counts.keys() == {low, low + 1}
        seen = [counts[low], counts[low + 1]]
        assert chisquare(seen, [2000 * (1 - rest), 2000 * rest]).pvalue > 1e-3
        assert chisquare((drawn == number).sum(0)).pvalue > 1e-3


def test_rows_are_their_sources_own_draws_with_their_weights(backend):
    buffers = [source(i, 5, backend.buffer) for i in range(2)]
    twins = copy.deepcopy(buffers)
    batch = rc.Mix(buffers, [0.25, 0.75]).sample(16, beta=0.9)
    own = rc.cat([twins[0].sample(4, beta=0.9), twins[1].sample(12, beta=0.9)])
    batch, own = (rows[rows.action.argsort()] for rows in (batch, own))
    torch.testing.assert_close(vars(batch) | {"key": own.key}, vars(own), rtol=0, atol=0)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("length", [None, 7])
def test_keys_lead_back_to_their_source(fast_backend, length, nested):
    buffers = [source(i, make=fast_backend.buffer) for i in range(3)]
    a, b, c = (rc.Slices(buffer, length) if length else buffer for buffer in buffers)
    mix = rc.Mix([rc.Mix([a, b]), c] if nested else [a, b, c])
    batch = mix.sample(200)
    again = mix.get(batch.key)
    torch.testing.assert_close(vars(again) | {"weight": batch.weight}, vars(batch), rtol=0, atol=0)
    assert mix.get(batch.key, fields=["reward"]).obs is None

    mix.update_priorities(batch.key, batch.action)
    mix.update(batch.key, reward=-batch.action)
    for buffer in buffers:
        rows = buffer.contents()
        drawn = torch.isin(rows.action, batch.action)
        assert drawn.any() and buffer.stats()["dropped_updates"] == 0
        assert torch.equal(buffer.priorities(rows.key) == rows.action, drawn)
        assert torch.equal(rows.reward == -rows.action, drawn)
        assert not buffer.get(batch.key).valid.any()


def test_keys_of_others_are_refused():
    inner = rc.Mix([buffer := source(0), source(1)])
    for other in (buffer, rc.Mix([inner, source(2)])):
        with pytest.raises(ValueError, match="no key of this Mix"):
            inner.update_priorities(other.sample(4).key, torch.ones(4))


def test_the_others_fill_in_until_a_source_has_rows():
    buffers = [source(0), source(1, steps=0), source(2)]
    mix = rc.Mix(buffers, [0.1, 0.6, 0.3])
    batch = mix.sample(20)
    assert origins(batch).bincount().tolist() == [5, 0, 15]
    mix.update_priorities(batch.key, batch.reward)
    assert torch.equal(mix.get(batch.key).action, batch.action)
    buffers[1].load_state_dict(source(1).state_dict())
    assert origins(mix.sample(20)).bincount().tolist() == [2, 12, 6]
    buffers[0].compact(0)
    mix.shares = [1, 1, 0]
    assert origins(mix.sample(20)).bincount().tolist() == [0, 20]
    buffers[1].compact(0)
    with pytest.raises(ValueError, match="Every source that has a share is empty"):
        mix.sample(20)


def test_a_refused_update_changes_no_source():
    plain, shared = source(0), source(1, 5, frames=rc.SharedFrames(1))
    mix, before = rc.Mix([plain, shared]), plain.contents()
    batch = mix.sample(8)
    with pytest.raises((ValueError, TypeError), match="frames"):
        mix.update(batch.key, obs=batch.next_obs)
    torch.testing.assert_close(plain.contents().obs, before.obs)


def test_a_sampler_of_your_own():
    class Doubled:
        def __init__(self, buffer):
            self.buffer, self.update_priorities = buffer, buffer.update_priorities

        def sample(self, batch_size, *, beta=None):
            batch = self.buffer.sample(batch_size, beta=beta)
            batch.reward *= 2
            return batch

    mix = rc.Mix([own := Doubled(source(0)), source(1)])
    with rc.Prefetcher(mix, 10) as batches:
        batch = next(batches)
    assert origins(batch).bincount().tolist() == [5, 5]
    mix.update_priorities(batch.key, torch.full((10,), 7.0))
    assert own.buffer.priorities(own.buffer.contents().key).max() == 7


class Wrapped:
    def __init__(self, inner):
        self.sample, self.update_priorities = inner.sample, inner.update_priorities
        self.get, self.update = inner.get, inner.update


@pytest.mark.parametrize(
    "nest",
    [
        lambda a, b, c, d: [Wrapped(rc.Mix([a, b])), c, d],
        lambda a, b, c, d: [a, Wrapped(rc.Mix([b, Wrapped(rc.Mix([c, d]))]))],
        lambda a, b, c, d: [rc.Mix([Wrapped(rc.Mix([a, b, c]))]), d],
        lambda a, b, c, d: [rc.Mix([a]), b, Wrapped(rc.Mix([rc.Mix([c, d])]))],
    ],
)
def test_keys_lead_through_a_sampler_that_wraps_a_mix(fast_backend, nest):
    buffers = [source(i, make=fast_backend.buffer) for i in range(4)]
    mix = rc.Mix(nest(*buffers))
    batch = mix.sample(64)
    keys = torch.cat([batch.key, batch.key.new_tensor([-1])])
    again = mix.get(keys)
    assert torch.equal(again.key, keys) and torch.equal(again.action[:-1], batch.action)
    mix.update_priorities(keys, again.action)
    for buffer in buffers:
        rows = buffer.contents()
        drawn = torch.isin(rows.action, batch.action)
        assert drawn.any() and buffer.stats()["dropped_updates"] == 0
        assert torch.equal(buffer.priorities(rows.key) == rows.action, drawn)


def test_a_key_with_no_room_for_its_source_is_refused():
    deep = source(0)
    for _ in range(15):
        deep = Wrapped(rc.Mix([deep]))
    assert deep.get(deep.sample(4).key).valid.all()
    with pytest.raises(ValueError, match=r"sources\[0\] gave the key.*one Mix"):
        rc.Mix([deep]).sample(4)


def test_sequence_buffers_mix():
    buffers = [rc.SequenceBuffer(8, length=2, overlap=0, seed=0) for _ in range(2)]
    for number, buffer in enumerate(buffers):
        value = torch.full((1,), float(number))
        for _ in range(4):
            buffer.add(value, value, value, value, value * 0)
    assert rc.Mix(buffers, [1, 3]).sample(8).reward.sum() == 6 * 2


def test_refusals():
    buffers = [source(0), source(1)]
    for shares, message in [([1], "each of the 2"), ([0, 0], "not all 0"), ([1, -1], "is -1")]:
        with pytest.raises(ValueError, match=message):
            rc.Mix(buffers, shares)
    with pytest.raises(TypeError, match="Pass a list"):
        rc.Mix(buffers[0])
    with pytest.raises(TypeError, match=r"sources\[1\] is 'demos'"):
        rc.Mix([buffers[0], "demos"])
    with pytest.raises(ValueError, match=r"cannot be mixed.*rows of shape \[3, 1\]"):
        rc.Mix([buffers[0], rc.Slices(buffers[1], 3)]).sample(4)


def test_a_sharded_source_is_refused():
    pytest.importorskip("ray")
    from replaycompact.integrations.ray import ShardedReplayBuffer

    with pytest.raises(TypeError, match="belong to its shards"):
        rc.Mix([ShardedReplayBuffer.__new__(ShardedReplayBuffer)])
