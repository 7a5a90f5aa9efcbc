"""Sizes at which the Triton kernels take another path, against the plain torch back end."""

import math

import pytest
import torch

import replaycompact as rc
from replaycompact.kernels import state
from tests.conftest import BACKENDS

pytestmark = pytest.mark.parametrize(
    "backend", [b for b in BACKENDS if b.name == "triton"], ids="-".join, indirect=True
)


def test_the_tree_has_room_for_any_capacity(backend):
    from replaycompact.kernels.on_triton import fans

    for bits in range(1, 32):
        for leaves in (2**bits - 1, 2**bits, min(2**bits + 1, 2**31)):
            assert leaves <= math.prod(fans(leaves)) <= max(2 * leaves, 2**20)


@pytest.mark.parametrize(
    ("leaves", "capacity", "normalize"),
    [(1, 9000, "batch"), pytest.param(2**26, 70_000, "buffer", marks=pytest.mark.slow)],
)
def test_a_tree_with_several_top_nodes_draws_as_the_plain_one(
    backend, monkeypatch, leaves, capacity, normalize
):
    from replaycompact.kernels import on_triton

    shape = on_triton.fans(leaves)
    monkeypatch.setattr(on_triton, "fans", lambda leaves: shape)
    random = torch.Generator().manual_seed(0)
    options = {"num_envs": 5, "priority": rc.Proportional(normalize=normalize)}
    plain = rc.ReplayBuffer(capacity, backend="torch", seed=0, **options)
    steps = torch.rand(5, capacity // 5 - 1, generator=random)
    plain.extend(steps, steps, steps, steps, steps > 1, td_error=steps)
    ours = backend.buffer(capacity, **options)
    ours.load_state_dict(plain.state_dict())

    # Repeated keys, and more changed nodes under one top node than a program takes at once.
    keys = torch.randint(capacity, (200,), generator=random).repeat(2)
    errors = 1000 * torch.rand(400, generator=random)
    for buffer in (ours, plain):
        buffer.update_priorities(keys[:40] % 2000, errors[:40] / 2)
        buffer.update_priorities(keys, errors)
        buffer.add(*[steps[:, 0]] * 4, steps[:, 0] > 1)
    torch.testing.assert_close(vars(ours.sample(70)), vars(plain.sample(70)), check_device=False)
    everything = torch.arange(0, capacity, 1 + capacity // 1000)
    for probe in (keys, everything, torch.arange(capacity - 5, capacity)):
        assert torch.equal(ours.priorities(probe).cpu(), plain.priorities(probe))


def seed_for(share):
    """A seed whose first draw of one row lies at `share / 2**53` of the total mass."""

    def unmixed(word):
        for shift, factor in ((31, state.MIX_B), (27, state.MIX_A), (30, 1)):
            word ^= (word >> shift) ^ (word >> 2 * shift)
            word = word * pow(factor, -1, 2**64) % 2**64
        return word

    words = (unmixed(share << 11 | spare) for spare in range(2048))
    seeds = (unmixed((word - state.SHUFFLE_ROUNDS * state.GOLDEN) % 2**64) for word in words)
    return next(seed for seed in seeds if seed < 2**63)


def test_a_draw_on_the_edge_between_two_groups_finds_a_row(backend):
    if backend.interpreted:
        pytest.skip("it takes the compiler's fused and reordered sums to round astray")
    envs = 2**17 + 8
    keys, ones = torch.tensor([20_480, 86_016, 2**17 + 5]), torch.ones(envs)
    buffer = backend.buffer(envs, num_envs=envs, priority=rc.Proportional(alpha=1, eps=0))
    buffer.add(ones, ones, ones, ones, ones < 0, mask=torch.isin(torch.arange(envs), keys))
    # A third of the first total rounds up, and the second depends on the order of its sum.
    for masses in torch.tensor([[1, 1, 1], [1.2506873e-10, 1.1748195, 4.4231403e-11]]):
        buffer.update_priorities(keys, masses)
        edge, drawn = int(masses[:2].double().sum() / masses.double().sum() * 2**53), set()
        for share in range(edge - 5, edge + 6):
            buffer._store.state.counters[state.SEED] = seed_for(share)
            buffer._store.state.counters[state.DRAWS] = 0
            drawn.add(buffer.sample(1).key.item())
        assert drawn == set(keys[1:].tolist())


def test_the_next_change_mends_the_count_that_overlapping_draws_leave(backend):
    buffer, one = backend.buffer(4), torch.ones(1)
    buffer.add(one, one, one, one, one < 0)
    buffer._store.state.prepared.tensors.finished.fill_(3)
    buffer.update_priorities([0], one)
    assert buffer.sample(2).weight.tolist() == [1, 1]
    assert buffer._store.state.counters[state.DRAWS] == 1


def lanes_of(kind, slots, random):
    draw = torch.randint(-(2**63), 2**63 - 1, (3, slots), generator=random)
    few = torch.randint(-2, 3, (3, slots), generator=random)
    return {
        "distinct": draw,
        "upper half tied": few << 32 | draw & 0xFFFFFFFF,
        "both halves tied": few << 32 | draw & 3,
        "extremes": torch.where(few < 0, -(2**63), torch.where(few > 0, 2**63 - 1, draw)),
        "one heavy tie": torch.where(few < 1, 0.5, torch.rand(3, slots, generator=random)),
        "powers of two": (2.0 ** (draw % 200 - 100)).float(),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "distinct",
        "upper half tied",
        "both halves tied",
        "extremes",
        "one heavy tie",
        "powers of two",
    ],
)
def test_the_bisection_finds_the_plain_selection(backend, kind):
    random = torch.Generator().manual_seed(0)
    sizes = [(1025, 985)] if backend.interpreted else [(256, 1), (257, 256), (16384, 8000)]
    for slots, keep in sizes:
        scores, lengths = lanes_of(kind, slots, random), [slots, keep + 1, keep]
        results = []
        for name, device in (backend, ("torch", "cpu")):
            given = scores.to(device, copy=True)
            rows = torch.arange(slots, device=device).repeat(3, 1)
            rc.compact_(rows, given, keep, lengths=lengths, backend=name)
            results.append(rows.cpu())
        assert torch.equal(*results)
