import dataclasses

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import replaycompact as rc
from tests.store.model import add, assert_whole, filled, names


def step(**changes):
    torch.manual_seed(0)
    obs = {"pixels": torch.randint(256, (2, 3, 5), dtype=torch.uint8), "vector": torch.randn(2, 3)}
    return {
        "obs": obs,
        "action": torch.tensor([1, 2], dtype=torch.int32),
        "reward": torch.tensor([0.5, -1.0]),
        "next_obs": {name: value.flip(0) for name, value in obs.items()},
        "terminated": torch.tensor([False, True]),
        "truncated": torch.tensor([True, True]),
    } | changes


def assert_same(a, b):
    torch.testing.assert_close(vars(a), vars(b), rtol=0, atol=0, check_device=False)


class Foreign:
    """An array of another library, which offers nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def read_only(tensor):
    return np.broadcast_to(tensor.numpy(), tensor.shape)


FORMS = {
    "numpy": lambda t: t.numpy(),
    "read-only": read_only,
    "reversed": lambda t: t.flip(0).numpy()[::-1],
    "big-endian": lambda t: t.numpy().astype(t.numpy().dtype.newbyteorder(">")),
    "every other env": lambda t: t.repeat_interleave(2, 0)[::2],
    "every other value": lambda t: torch.stack([t, t], -1)[..., 1],
    "lists": lambda t: t.tolist(),
    "list of tensors": list,
    "wider": lambda t: t.double() if t.is_floating_point() else t.long(),
    "requires grad": lambda t: t.clone().requires_grad_() * 1 if t.is_floating_point() else t,
    "dlpack": Foreign,
}


@pytest.mark.parametrize("n_step", [1, 2])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_input_as_users_have_it_equals_the_clean_form(backend, form, n_step):
    if backend.interpreted and form not in (FORMS["every other env"], FORMS["reversed"]):
        pytest.skip("the other forms reach the kernels as the clean one does")
    clean, other = (backend.buffer(8, num_envs=2, n_step=n_step) for _ in range(2))
    second = step(td_error=torch.tensor([2.0, -3.0]), mask=torch.tensor([True, True]))
    for buffer, given in ((clean, second), (other, pytree.tree_map(form, second))):
        buffer.add(**step())
        buffer.add(**given)
    rows = other.contents()
    assert_same(rows, clean.contents())
    assert other.priorities(rows.key).tolist() == [1, 2, 1, 3]
    assert not any(leaf.requires_grad for leaf in pytree.tree_leaves(rows))


def test_scalars_may_be_columns_of_other_dtypes(backend):
    clean, other = (backend.buffer(8, num_envs=2) for _ in range(2))
    clean.add(**step())
    changes = {"reward": [[0.5], [-1]], "terminated": [[0.0], [1.0]], "truncated": [1, 1]}
    other.add(**step(**{name: np.array(value) for name, value in changes.items()}))
    assert_same(other.contents(), clean.contents())
    assert clean.contents().discount.tolist() == pytest.approx([0.99, 0])


def test_a_first_reward_that_is_an_integer_does_not_round_the_next(backend):
    buffer = backend.buffer(4)
    for reward in (0, 0.5):
        buffer.add([[1.0]], 0, reward, [[2.0]], False)
    assert buffer.contents().reward.tolist() == [0, 0.5]


def test_nested_fields_keep_their_dtypes_and_bits(backend):
    nan = torch.tensor([[0x7FC12345, -1, 1]], dtype=torch.int32).view(torch.float32)
    obs = {
        "pixels": torch.randint(256, (1, 3, 41, 41), dtype=torch.uint8),
        "inner": (nan, {7: torch.tensor([2**62 + 1])}),
    }
    action = (torch.tensor([[65535]], dtype=torch.uint16), torch.tensor([1 + 2j]).conj())
    extras = {"log_prob": torch.tensor([0.1], dtype=torch.float64)}
    buffer = backend.buffer(4)
    buffer.add(obs, action, 0, dict(reversed(obs.items())), False, extras=extras)
    for batch in (buffer.sample(1), buffer.contents()):
        got = batch.obs, batch.next_obs, batch.action, batch.extras
        torch.testing.assert_close(
            got, (obs, obs, action, extras), rtol=0, atol=0, equal_nan=True, check_device=False
        )
        assert batch.obs["inner"][0].view(torch.int32).tolist() == [[0x7FC12345, -1, 1]]
        assert all(leaf.is_contiguous() for leaf in pytree.tree_leaves(batch))


def test_tensordicts_come_back_as_tensordicts():
    TensorDict = pytest.importorskip("tensordict").TensorDict
    obs = TensorDict({"a": torch.ones(2, 3), "b": {"c": torch.arange(2)}}, [2])
    buffer = rc.ReplayBuffer(8, num_envs=2)
    buffer.add(**step(obs=obs, next_obs=obs.to_dict()))
    batch = rc.cat([buffer.contents(), buffer.sample(3, out=buffer.sample(3))])
    assert batch.obs.batch_size == (5,)
    assert batch.obs["b", "c"].tolist() == (batch.action - 1).tolist()


def test_the_store_shares_memory_with_neither_input_nor_output(backend):
    buffer, given = backend.buffer(8, num_envs=2), step()
    buffer.add(**given)
    before = pytree.tree_map(torch.clone, buffer.contents())
    for leaf in pytree.tree_leaves((given, buffer.sample(4), buffer.contents())):
        leaf.zero_()
    assert_same(buffer.contents(), before)


@pytest.mark.parametrize("n_step", [1, 2])
def test_what_began_in_inference_mode_goes_on_outside_it(backend, n_step):
    with torch.inference_mode():
        buffer = backend.buffer(4, num_envs=2, n_step=n_step)
        for _ in range(3):
            buffer.add(**step())
        buffer.update_priorities(buffer.sample(2).key, [1, 2])
    buffer.add(**step())
    batch = buffer.sample(2)
    buffer.update_priorities(batch.key, [1, 2])
    weight = torch.ones(2, requires_grad=True, device=backend.device)
    (weight * batch.reward).sum().backward()
    assert torch.equal(weight.grad, batch.reward)


def test_torchs_default_dtype_and_device_do_not_matter():
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            buffer = rc.ReplayBuffer(2, n_step=2)
            for _ in range(4):
                buffer.add(np.ones(1), 0, 1, np.ones(1), True)
            batch = buffer.sample(2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert batch.weight.dtype == batch.reward.dtype == torch.float32
    assert batch.reward.tolist() == batch.weight.tolist() == [1, 1]


VECTOR = torch.zeros(2, 3)
PIXELS = torch.zeros(2, 3, 5, dtype=torch.uint8)
BAD_STEPS = {
    "shape": ({"obs": {"pixels": PIXELS, "vector": VECTOR.T}}, r"obs\['vector'\] has shape \[3, 2"),
    "missing": ({"obs": {"pixels": PIXELS}}, r"obs\['vector'\] is missing"),
    "new": ({"next_obs": {"pixels": PIXELS, "vector": VECTOR, "x": 0}}, r"next_obs\['x'\] is new"),
    "not nested": ({"obs": VECTOR}, "obs is a Tensor. Pass a dict"),
    "nested": ({"action": {"a": 1}}, "action is a dict"),
    "new extras": ({"extras": {"task": [1, 2]}}, r"extras\['task'\] is new"),
    "floats": ({"action": [1.0, 2.0]}, "action has dtype torch.float64, but is stored as.*int32"),
    "too large": ({"action": [1, 2**40]}, f"action holds {2**40}"),
    "negative": ({"obs": {"pixels": PIXELS.char() - 1, "vector": VECTOR}}, "pixels.. holds -1"),
    "rewards": ({"reward": [1, 2, 3]}, r"reward has shape \[3\]. Pass \[2\]"),
    "one reward": ({"reward": 1.0}, r"reward has shape \[\]"),
    "no reward": ({"reward": None}, "reward is None"),
    "complex": ({"reward": [1j, 1]}, "reward has dtype torch.complex128"),
    "text": ({"reward": np.array(["a", "b"])}, "reward is a ndarray of dtype <U1"),
    "flag": ({"terminated": [0.99, 0]}, "terminated holds 0.99. Pass only 0 and 1"),
    "mask of ids": ({"mask": [0, 2]}, "mask holds 2"),
    "errors": ({"td_error": VECTOR}, r"td_error has shape \[2, 3\]"),
}


@pytest.mark.parametrize(("change", "message"), BAD_STEPS.values(), ids=BAD_STEPS)
def test_a_bad_step_names_its_field_and_changes_nothing(change, message):
    buffer = rc.ReplayBuffer(2, num_envs=2)
    buffer.add(**step())
    before = buffer.contents()
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.add(**step(**change))
    assert_same(buffer.contents(), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(4), 0, 0, np.zeros(4), False), r"obs has shape \[4\].*obs\[None\]"),
        ((np.zeros((1, 4)), 0, 0, np.zeros((1, 3)), False), r"next_obs has rows of shape \[3\]"),
        ((np.zeros((1, 0)), 0, 0, np.zeros((1, 0)), False), "Leave empty arrays out"),
        (([0], 0, [1, 2], [0], False), "reward has shape"),
    ],
)
def test_a_bad_first_step_does_not_fix_the_layout(arguments, message):
    buffer = rc.ReplayBuffer(4)
    with pytest.raises(ValueError, match=message):
        buffer.add(*arguments)
    add(buffer, [7])
    assert_whole(buffer.sample(1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: rc.ReplayBuffer(3, num_envs=4), "capacity is 3.*each of num_envs needs a slot"),
        (lambda b: rc.ReplayBuffer(4, num_envs=0), "num_envs is 0"),
        (lambda b: rc.ReplayBuffer(4, gamma=1.5), "gamma is 1.5"),
        (lambda b: rc.ReplayBuffer(4, n_step=0), "n_step is 0"),
        (lambda b: rc.ReplayBuffer(4, device="gpu"), "device is 'gpu'"),
        (lambda b: rc.ReplayBuffer(4, device="meta"), "sample_device='meta'"),
        (lambda b: rc.ReplayBuffer(4, device="mps"), "float64.*sample_device='mps'"),
        (lambda b: rc.ReplayBuffer(4, priority=0.6), "priority is 0.6"),
        (lambda b: rc.ReplayBuffer(4, retention=rc.KeepTop), "retention is .*KeepTop"),
        (lambda b: rc.ReplayBuffer(4, storage_dtypes={"reward": torch.half}), "names 'reward'"),
        (lambda b: rc.ReplayBuffer(4, storage_dtypes={"obs": torch.int8}), "is torch.int8"),
        (lambda b: b.sample(0), "batch_size is 0"),
        (lambda b: b.sample(1, beta=-1), "beta is -1"),
        (lambda b: b.compact(5), "keep is 5"),
        (lambda b: b.resize(0), "capacity is 0"),
        (lambda b: b.chunks(0), "size is 0"),
        (lambda b: add(b, [1], "extend"), r"Pass \[num_envs, steps\]"),
        (lambda b: b.update_priorities([0.0], [1]), "keys has dtype torch.float64"),
        (lambda b: b.update_priorities([0, 0], 1.0), r"td_error has shape \[\], for 2 keys"),
        (lambda b: b.update_priorities([0, 0], np.ones((2, 2))), r"shape \[2, 2\]"),
        (lambda b: b.sample(2, out=b.sample(3)), r"out.obs is torch.int64 \[3\]"),
        (
            lambda b: b.sample(1, out=dataclasses.replace(x := b.sample(1), obs=x.key)),
            "same memory",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    buffer = rc.ReplayBuffer(4)
    add(buffer, [1])
    with pytest.raises((ValueError, TypeError), match=message):
        call(buffer)
    assert names(buffer) == [1]


@pytest.mark.parametrize("retention", [rc.KeepTop(), rc.KeepNewest()])
def test_extend_equals_adding_step_by_step(backend, retention):
    once, stepwise = (backend.buffer(8, num_envs=2, retention=retention) for _ in range(2))
    time_major = torch.arange(20).view(10, 2)
    for buffer in (once, stepwise):
        add(buffer, [[-4, -3], [-2, -1]], "extend", td_error=[[9, 2], [1, 5]])
    add(once, time_major.T, "extend")
    for row in time_major:
        add(stepwise, row)
    assert_same(once.contents(), stepwise.contents())
    assert_same(once.sample(6), stepwise.sample(6))
    keys = once.contents().key
    assert torch.equal(once.priorities(keys), stepwise.priorities(keys))


def test_sample_fills_the_batch_that_it_is_given(backend):
    buffer, twin = (filled(backend, np.arange(9)) for _ in range(2))
    out, _ = buffer.sample(5), twin.sample(5)
    addresses = [leaf.data_ptr() for leaf in pytree.tree_leaves(out)]
    assert buffer.sample(5, out=out) is out
    assert [leaf.data_ptr() for leaf in pytree.tree_leaves(out)] == addresses
    assert_same(out, twin.sample(5))


def test_chunks_are_bounded_and_skip_rows_that_have_gone(backend):
    buffer = filled(backend, [9, 9, 9, 1, 8, 1, 1, 7], retention=rc.KeepTop(0.5, 0))
    assert [len(chunk) for chunk in buffer.chunks(3)] == [3, 3, 2]
    assert_same(rc.cat(buffer.chunks(3)), buffer.contents())
    chunks = buffer.chunks(3)
    next(chunks)
    buffer.compact(5)
    assert [chunk.obs.tolist() for chunk in chunks] == [[4], [7]]


@pytest.mark.parametrize("n_step", [1, 2])
def test_narrow_storage_is_served_as_it_came(backend, n_step):
    options = {"num_envs": 2, "n_step": n_step}
    narrow = backend.buffer(1000, storage_dtypes={"obs": torch.bfloat16}, **options)
    wide = backend.buffer(1000, **options)
    for buffer in (narrow, wide):
        buffer.add(**step())
    wanted = wide.sample(4)
    for obs in (wanted.obs, wanted.next_obs):
        obs["vector"] = obs["vector"].bfloat16().float()
    out = narrow.sample(4)
    assert_same(out, wanted)
    assert narrow.sample(4, out=out).action.tolist() == wide.sample(4).action.tolist()
    assert wide.nbytes - narrow.nbytes >= 1000 * 2 * 3 * 2


def test_storage_dtypes_can_name_one_entry_and_catch_mistakes():
    obs = {"a": [[1.001]], "ab": [[1.001]], "id": [3]}
    buffer = rc.ReplayBuffer(4, storage_dtypes={"obs.a": torch.float16})
    buffer.add(obs, 0, 0, obs, False)
    assert buffer.contents().next_obs["a"].item() == 1 + 2**-10
    assert buffer.contents().next_obs["ab"].item() == 1.001
    with pytest.raises(ValueError, match=r"obs\['a'\] holds 100000.0, which overflows"):
        buffer.add(obs | {"a": [[1e5]]}, 0, 0, obs, False)
    with pytest.raises(ValueError, match=r"names \['obs.id'\], which is no float field"):
        rc.ReplayBuffer(4, storage_dtypes={"obs.id": torch.float16}).add(obs, 0, 0, obs, False)


def test_batches_are_served_on_the_sample_device():
    device = "cuda" if torch.cuda.is_available() else "meta"
    buffer = rc.ReplayBuffer(4, num_envs=2, sample_device=device)
    buffer.add(**step())
    batches = buffer.sample(3), buffer.contents()
    assert {leaf.device.type for leaf in pytree.tree_leaves(batches)} == {device}
    assert buffer.device.type == "cpu"


def test_cat_joins_like_batches_and_refuses_others():
    first, second = rc.ReplayBuffer(4), rc.ReplayBuffer(4)
    add(first, [1])
    add(second, [2])
    joined = rc.cat([first.sample(2), second.sample(3)])
    assert joined.obs.tolist() == [1, 1, 2, 2, 2]
    assert_whole(joined)
    with pytest.raises(ValueError, match=r"batches\[1\].obs has torch.float32"):
        rc.cat([joined, dataclasses.replace(joined, obs=joined.reward)])


def test_stats_are_flat_numbers_and_repr_says_what_is_inside(backend):
    assert backend.buffer(4).stats()["priority_p50"] == 0
    options = {"priority": rc.Proportional(alpha=1, eps=0), "retention": rc.KeepTop(0.5, 0)}
    buffer = filled(backend, [4, 0, 0, 3, 1], 4, **options)
    stats = buffer.stats()
    assert {type(value) for value in stats.values()} == {int, float}
    wanted = {"size": 3, "fill": 0.75, "added": 5, "evictions": 2, "compactions": 1}
    wanted |= {"age_min": 0, "age_p50": 1, "age_max": 4, "priority_p50": 3, "priority_max": 4}
    assert {name: stats[name] for name in wanted} == wanted
    assert stats["effective_sample_size"] == pytest.approx(8**2 / 26)
    assert stats["compaction_seconds"] > 0 < stats["scratch_bytes"]
    for part in ("3 of 4 rows", "KeepTop(fraction=0.5, recent=0.0)", "action: float32[5]"):
        assert part in repr(buffer)
    buffer.beta = 0.75
    assert "beta=0.75" in repr(buffer)
    megabytes = float(repr(buffer).split(" MB")[0].split()[-1])
    assert megabytes * 1e6 == pytest.approx(buffer.nbytes, rel=0.06)
