"""What a user passes is stored as it is, or refused by name before a kernel sees it."""

import collections
import copy
import enum
import io
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import replaycompact as rc
from replaycompact.base.inputs import far_from_overflow
from tests.conftest import compiles_calls

Z = torch.zeros(4)


class Wrapper(torch.Tensor):
    """Holds its values in another tensor, as DTensor does."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args = tree_map(lambda a: a.inner if isinstance(a, Wrapper) else a, args)
        return tree_map(Wrapper, function(*args, **kwargs or {}))


def zero_gradient(*shape):
    x = torch.ones(shape, requires_grad=True)
    return torch.autograd.grad(x.sgn().sum(), x)[0]


def freed(tensor):
    tensor = torch.cat([tensor, tensor])[len(tensor) :]
    tensor.untyped_storage().resize_(0)
    return tensor


NO_MEMORY = {
    "wrapper": Wrapper,
    "sparse": torch.Tensor.to_sparse,
    "quantized": lambda t: torch.quantize_per_tensor(t.float(), 0.5, 0, torch.qint32),
    "freed": freed,
}


def warm(**options):
    buffer = rc.ReplayBuffer(16, num_envs=4, **options)
    for _ in range(2):
        buffer.add(Z + 5, Z, Z + 5, Z, Z)
    return buffer


class ScoredBy(rc.Retention):
    def score(self, rows):
        return self.make(rows.error)


def compact_by(make):
    buffer = warm(retention=ScoredBy())
    buffer.retention.make = make
    buffer.compact(4)


def sample_into(make):
    batch = (buffer := warm()).sample(4)
    batch.reward = make(Z)
    buffer.sample(4, out=batch)


def append(make):
    (history := rc.HistoryBuffer(2, 4)).append(Z)
    history.append(make(Z))


CALLS = {
    "obs": lambda make: rc.ReplayBuffer(8, num_envs=4).add(make(Z), Z, Z, Z, Z),
    "action": lambda make: warm().add(Z, make(Z), Z, Z, Z),
    "mask": lambda make: warm(n_step=2).add(Z, Z, Z, Z, Z, mask=make(Z > 0)),
    "td_error": lambda make: warm().update_priorities(torch.arange(4), make(Z)),
    "keys": lambda make: warm().update_priorities(make(torch.arange(4)), Z),
    "reward": lambda make: warm().update(torch.arange(4), reward=make(Z)),
    "state": lambda make: rc.SequenceBuffer(8, 2, 0, num_envs=4).add(Z, Z, Z, Z, Z, state=make(Z)),
    "score": compact_by,
    "out.reward": sample_into,
    "data": append,
    "tensors": lambda make: rc.compact_(make(Z[None].clone()), torch.arange(4.0)[None], 2),
    "lengths": lambda make: rc.compact_([], Z[None].clone(), 2, lengths=make(torch.tensor([3]))),
}


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("kind", NO_MEMORY)
@pytest.mark.parametrize("argument", CALLS)
def test_a_tensor_without_plain_memory_is_refused_by_name(argument, kind):
    with pytest.raises(TypeError, match=rf"{argument}.* is a .*Pass"):
        CALLS[argument](NO_MEMORY[kind])


def test_autograds_zero_gradient_is_read_as_zeros_and_never_written():
    buffer, zero = warm(), zero_gradient(8)
    assert zero.data_ptr() == 0
    buffer.add(zero[4:], Z, zero[:4], Z, Z, td_error=zero[:4])
    buffer.update_priorities(torch.arange(4), zero[4:])
    assert buffer.get(buffer.newest_keys()).obs.tolist() == [0] * 4
    assert buffer.priorities([0, 8]).tolist() == [0, 0]
    with pytest.raises(TypeError, match="plain memory"):
        sample_into(lambda _: zero_gradient(4))


def test_a_tensor_inside_vmap_is_refused():
    buffer = warm()
    with pytest.raises(TypeError, match=r"obs is a .*plain memory"):
        torch.vmap(lambda obs: buffer.add(obs, Z, Z, Z, Z) or obs)(torch.ones(2, 4))


E4, E5 = torch.float8_e4m3fn, torch.float8_e5m2


def stored(dtype, value):
    buffer, first = rc.ReplayBuffer(8), torch.zeros(1).to(dtype)
    buffer.add(first, [0], [0.0], first, [0])
    try:
        buffer.add(value, [0], [0.0], first, [0])
    except ValueError:
        assert len(buffer) == 1
        raise
    return buffer.contents().obs[1].to(torch.complex128).item()


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (torch.float32, 3.4e38, -3.5e38),
        (torch.bfloat16, 3.39e38, 3.4e38),
        (torch.float16, 65519, 65520),
        (E4, 448.0, 1e4),
        (E4, -450.0, np.inf),
        (E5, np.inf, 1e5),
        (torch.complex64, 1e38j, 1e39j),
    ],
)
def test_overflow_is_refused_and_rounding_is_not(dtype, fits, overflows):
    assert stored(dtype, np.array([fits])) == pytest.approx(fits, rel=0.01)
    with pytest.raises(ValueError, match=rf"obs holds .* overflows {dtype}"):
        stored(dtype, np.array([overflows]))


def test_an_overflowing_reward_is_refused_and_such_an_error_is_counted():
    buffer, huge = warm(), np.full(4, 1e39)
    with pytest.raises(ValueError, match=r"reward holds 1e.39.*clip"):
        buffer.add(Z, Z, huge, Z, Z)
    with pytest.warns(RuntimeWarning, match="NaN or inf"):
        buffer.update_priorities(torch.arange(4), huge)


def test_a_masked_array_is_taken_only_if_nothing_is_hidden():
    buffer = warm()
    buffer.add(np.ma.array([1, 2, 3, 4.0], mask=False), Z, Z, Z, Z)
    assert buffer.get(buffer.newest_keys()).obs.tolist() == [1, 2, 3, 4]
    for hidden in (np.ma.masked_less([1, 2, 3, 4.0], 2), [[np.ma.masked], [1], [2], [3]]):
        with pytest.raises(ValueError, match="obs is a masked array"):
            buffer.add(hidden, Z, Z, Z, Z)


def test_a_reward_for_each_objective_is_pointed_to_extras():
    with pytest.raises(ValueError, match=r"Pass \[1\].*extras") as error:
        rc.ReplayBuffer(8).add([0], [0], [[1.0, 2.0]], [0], [0])
    assert "[None]" not in str(error.value)


Seen = collections.namedtuple("Seen", "view legal")


def copies(buffer, folder):
    buffer.save(folder / "buffer")
    torch.save(buffer.state_dict(), file := io.BytesIO())
    (taker := copy.deepcopy(buffer)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return type(buffer).load(folder / "buffer"), pickle.loads(pickle.dumps(buffer)), taker


@pytest.mark.filterwarnings("ignore:You are using `torch.load`")
def test_a_namedtuple_comes_back_as_it_went_in(tmp_path, monkeypatch):
    buffer, obs = rc.ReplayBuffer(8, num_envs=4), {"own": Seen(Z + 1, Z > 0)}
    buffer.add(obs, Z, Z, obs, Z)
    for twin in (buffer, *copies(buffer, tmp_path)):
        twin.add({"own": (Z + 1, Z > 0)}, Z, Z, obs, Z)
        seen = rc.cat([twin.sample(2), twin.contents()[:1]]).obs["own"]
        assert (type(seen), seen.view.tolist()) == (Seen, [1] * 3)
    swapped = {"own": collections.namedtuple("Seen", "legal view")(Z, Z > 0)}
    with pytest.raises(ValueError, match=r"exactly \['view', 'legal'\]"):
        buffer.add(swapped, Z, Z, obs, Z)
    with pytest.raises(ValueError, match=r"exactly \['view', 'legal'\]"):
        buffer.update(torch.arange(4), obs=swapped)
    assert buffer.state_dict()["version"] == 3

    monkeypatch.setattr(rc.base.nest, "_NAMED_TUPLES", {})  # a program that lacks the class
    seen = rc.ReplayBuffer.load(tmp_path / "buffer").sample(1).obs["own"]
    assert (type(seen).__name__, seen._fields) == ("Seen", Seen._fields)


@compiles_calls
def test_a_namedtuple_comes_back_from_compiled_calls():
    def step(obs):
        buffer.add(obs, Z, Z, obs, Z)
        return buffer.sample(2).obs.view

    buffer = rc.ReplayBuffer(8, num_envs=4)
    step(obs := Seen(Z + 1, Z > 0))
    assert torch.compile(step, fullgraph=True, backend="aot_eager")(obs).tolist() == [1, 1]


class Name(str, enum.Enum):
    CAMERA = "camera"


class Limb(enum.IntEnum):
    ARM = 3


@pytest.mark.parametrize("key", [np.str_("camera"), Name.CAMERA, Limb.ARM], ids=repr)
@pytest.mark.parametrize(
    "make",
    [
        lambda: rc.ReplayBuffer(8, num_envs=4),
        lambda: rc.ReplayBuffer(8, num_envs=4, frames=rc.SharedFrames(1)),
        lambda: rc.SequenceBuffer(8, 1, 0, num_envs=4),
    ],
)
def test_keys_that_are_enums_or_numpy_strings_load(key, make, tmp_path):
    buffer, obs = make(), {key: Z + 1}
    buffer.add(obs, Z, Z, obs, Z)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        twins = copies(buffer, tmp_path)
    for twin in twins:
        twin.add(obs, Z, Z, obs, Z)
        assert len(twin) == 8 and (twin.contents().obs[key] == 1).all()


def test_a_state_whose_columns_are_named_by_an_enums_repr_loads():
    buffer, obs = rc.ReplayBuffer(8, num_envs=4), {"camera": Z + 1}
    buffer.add(obs, Z, Z, obs, Z)
    state = buffer.state_dict()
    state["settings"]["store"]["layout"]["fields"][0]["columns"][0]["name"] = (
        f"obs[{Name.CAMERA!r}]"
    )
    (twin := rc.ReplayBuffer(8, num_envs=4)).load_state_dict(state)
    assert twin.contents().obs[Name.CAMERA].tolist() == [1] * 4


def test_a_saved_namedtuple_loads_without_its_class():
    buffer = rc.ReplayBuffer.load(Path(__file__).parents[1] / "checkpoint/version3_namedtuple.zip")
    seen = buffer.contents().obs
    assert (seen.view.tolist(), seen.legal.tolist()) == ([[1, 2]], [True])


def test_a_datasets_namedtuple_comes_back_as_it_went_in():
    pair = collections.namedtuple("Pair", "left right")
    steps = {"action": [0] * 3, "reward": [0] * 3, "terminated": [0, 0, 1]}
    buffer = rc.ReplayBuffer.from_dataset({"obs": pair([1, 2, 3], [4, 5, 6]), **steps})
    assert type(obs := buffer.contents().obs) is pair and obs.right.tolist() == [4, 5, 6]


def test_complex_keys_are_refused():
    with pytest.raises(TypeError, match=r"keys has dtype torch\.complex64"):
        rc.ReplayBuffer(2).get(torch.tensor([1j]))


@pytest.mark.parametrize("sign", [1, -1])
def test_values_are_far_from_overflow_below_two_to_the_63(sign):
    for value in (0, 1e-45, 1, 2**63 * 0.9999, 2.0**63, 1e30, 3e38, np.inf, np.nan):
        values = torch.ones(3, 4)
        values[2, 1] = sign * value
        assert far_from_overflow(values[:, 1]) == far_from_overflow(values) == (value < 2**63)
        assert far_from_overflow(values[:, 2]) and far_from_overflow(values[:0])
