import subprocess
import sys
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import replaycompact as rc
from replaycompact.datasets import source as sources
from replaycompact.datasets.split import split

FIELDS = "obs", "action", "reward", "next_obs", "terminated", "truncated", "discount", "extras"
from_dataset = rc.ReplayBuffer.from_dataset


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 2048)


def episodes(lengths, ends, first=1):
    """D4RL's arrays. An observation stacks two frames, each of which is [episode, time]."""
    steps = []
    for e, (length, end) in enumerate(zip(lengths, ends, strict=True), first):
        for t in range(length):
            flags = [t == length - 1 and end in (flag, "both") for flag in ("terminal", "timeout")]
            steps.append(
                ([[e, t - 1], [e, t]], e * 1000 + t, t + 0.5, [[e, t], [e, t + 1]], *flags)
            )
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    dtypes = np.float32, np.int64, np.float32, np.float32, bool, bool
    return dict(zip(names, map(np.array, zip(*steps, strict=True), dtypes), strict=True))


def some(count=12, seed=0, longest=25):
    random = np.random.default_rng(seed)
    ends = [*random.choice(["terminal", "timeout", "both"], count - 1), "open"]
    return episodes(random.integers(1, longest, count), ends)


def without(data, *names):
    return {name: array for name, array in data.items() if name not in names}


def assert_same(one, other):
    one, other = one.contents(), other.contents()
    for name in (*FIELDS, "key"):
        torch.testing.assert_close(getattr(one, name), getattr(other, name), rtol=0, atol=0)


def transitions_of(data):
    """The naive reading, as (obs, action, reward, next_obs, terminated, truncated)."""
    found, obs = [], data["observations"].tolist()
    for i in range(len(obs)):
        terminated = bool(data["terminals"][i])
        truncated = bool(data["timeouts"][i]) or (i == len(obs) - 1 and not terminated)
        if "next_observations" in data:
            after = data["next_observations"][i].tolist()
        elif terminated or not truncated:
            after = obs[i] if terminated else obs[i + 1]
        else:
            if found and not found[-1][4]:
                found[-1][5] = True
            continue
        action, reward = int(data["actions"][i]), float(data["rewards"][i])
        found.append([obs[i], action, reward, after, terminated, truncated])
    return found


def folded(steps, n, gamma, *, late=False):
    """The rows of one env's steps, after which its episode is closed.

    If that comes `late`, an n-step row that was already whole does not get the mark.
    """
    rows = []
    for i, (obs, action, *_) in enumerate(steps):
        total = 0
        for j in range(i, i + n):
            _, _, reward, after, terminated, truncated = steps[j]
            total += gamma ** (j - i) * reward
            closed = j == len(steps) - 1 and not (late and j - i == n - 1 > 0)
            if terminated or (truncated := truncated or closed):
                break
        discount = 0 if terminated else gamma ** (j - i + 1)
        rows.append((obs, action, total, after, terminated, truncated, discount))
    return rows


def lanes_of(buffer):
    rows, lanes = buffer.contents(), [[] for _ in range(buffer.num_envs)]
    for key, *row in zip(*(getattr(rows, f).tolist() for f in ("key", *FIELDS[:7])), strict=True):
        lanes[key % buffer.num_envs].append(tuple(row))
    return lanes


def play(buffer, lengths, first):
    """An open episode in each env, of these lengths. Returns each env's steps."""
    count = max(lengths)
    data = episodes([count] * len(lengths), ["open"] * len(lengths), first)
    arrays = [a.reshape(len(lengths), count, *a.shape[1:]) for a in data.values()]
    buffer.extend(*arrays[:5], mask=np.arange(count) < np.array(lengths)[:, None])
    steps = [[*step[:5], False] for step in transitions_of(data)]
    return [steps[env * count :][:length] for env, length in enumerate(lengths)]


def check_against_the_model(make, seed, n_step, frames, longest=25):
    random = np.random.default_rng(seed)
    envs, data = int(random.choice([1, 2, 3, 7, 40])), some(seed=seed, longest=longest)
    if seed % 2:
        del data["next_observations"]
    steps, held = transitions_of(data), [1, *random.integers(0, 9, envs - 1)]
    slots = max(-(-(len(steps) + sum(held)) // envs), *held, n_step) + int(
        random.choice([0, 0, 30])
    )
    policy = [rc.KeepAll(), rc.KeepTop(), rc.KeepNewest()][seed % 3]
    shared = rc.SharedFrames(2, frames_per_row=3) if frames else None
    options = {"n_step": n_step, "gamma": 0.5, "frames": shared, "retention": policy}
    buffer = make(slots * envs, num_envs=envs, **options)
    before = play(buffer, held, first=100)
    buffer.add_dataset(data)

    # Where the dataset is cut is the buffer's choice. All else follows from it.
    done, lanes = 0, lanes_of(buffer)
    for old, lane in zip(before, lanes, strict=True):
        stretch = steps[done : done + len(lane) - len(old)]
        assert lane == folded(old, n_step, 0.5, late=True) + folded(stretch, n_step, 0.5)
        done += len(stretch)
    assert done == len(steps)
    assert buffer.stats()["evictions"] == 0

    if max(map(len, lanes)) + 3 <= slots:
        later = play(buffer, [3] * envs, first=200)
        buffer.end_episodes()
        expected = [
            a + folded(b, n_step, 0.5, late=True) for a, b in zip(lanes, later, strict=True)
        ]
        assert lanes_of(buffer) == expected


@pytest.mark.parametrize("frames", [False, True])
@pytest.mark.parametrize("n_step", [1, 3])
def test_episodes_stay_apart_and_what_fits_is_stored_whole(n_step, frames, monkeypatch):
    for seed in range(48):
        monkeypatch.setattr(sources, "PIECE_BYTES", 2048 if seed % 4 else 1 << 20)
        check_against_the_model(rc.ReplayBuffer, seed, n_step, frames)


def test_every_back_end_agrees_with_the_model(backend):
    check_against_the_model(backend.buffer, 1, 1, False, longest=4)
    if not backend.interpreted:
        check_against_the_model(backend.buffer, 0, 3, True)


@pytest.mark.parametrize("n_step", [1, 4, 500])
@pytest.mark.parametrize("envs", [1, 5, 300])
def test_from_dataset_is_an_exact_fit_that_keeps_all(envs, n_step):
    data = some()
    total = len(data["rewards"])
    demos = from_dataset(data, num_envs=envs, n_step=n_step)
    assert (len(demos), demos.capacity) == (total, -(-total // envs) * envs)
    assert isinstance(demos.retention, rc.KeepAll)
    assert demos.contents().action.tolist() == data["actions"].tolist()


@pytest.mark.parametrize("policy", [rc.KeepTop(), rc.KeepNewest()], ids=repr)
def test_a_dataset_that_does_not_fit_is_thinned_by_the_policy(policy, small_pieces):
    buffer = from_dataset(some(40), 90, num_envs=3, n_step=3, retention=policy)
    rows = buffer.contents()
    assert buffer.stats()["added"] == len(some(40)["rewards"]) > 90 >= len(rows) > 60
    assert torch.equal(rows.obs[:, 1, 0], rows.next_obs[:, 1, 0])


def test_the_split_fits_and_prefers_the_ends_of_episodes():
    assert split(np.array([48, 103, 149, 200]), np.full(4, 500)).tolist() == [0, 48, 103, 149, 200]
    assert np.diff(split(np.array([200]), np.full(4, 130))).max() <= 60
    random = np.random.default_rng(0)
    for _ in range(500):
        free = random.integers(0, 40, random.integers(1, 6))
        free[0] += 1
        ends = np.unique(random.integers(1, free.sum() + 1, 4))
        shares = np.diff(split(ends, free))
        assert shares.sum() == ends[-1]
        assert ((shares >= 0) & (shares <= free)).all()


def test_without_next_observations_only_a_terminated_last_step_stays():
    data = episodes([3, 1, 2, 1, 2], ["timeout", "timeout", "terminal", "timeout", "open"])
    rows = from_dataset(without(data, "next_observations")).contents()
    assert rows.action.tolist() == [1000, 1001, 3000, 3001, 5000]
    assert rows.next_obs[:, 1].tolist() == [[1, 1], [1, 2], [3, 1], [3, 1], [5, 1]]
    assert rows.terminated.tolist() == [False, False, False, True, False]
    assert rows.truncated.tolist() == [False, True, False, False, True]


def test_time_limits_without_a_flag_are_found_from_the_observations(small_pieces):
    data = episodes([30, 1, 45, 9, 60], ["timeout", "timeout", "terminal", "timeout", "open"])
    assert_same(from_dataset(without(data, "timeouts"), n_step=3), from_dataset(data, n_step=3))
    data["observations"][:, 0, 0] = data["next_observations"][:, 0, 0] = np.nan
    data["observations"][:, 0, 1] = data["next_observations"][:, 0, 1] = 0.1
    data["next_observations"] = data["next_observations"].astype(np.float64) * (1 + 1e-12)
    assert from_dataset(without(data, "timeouts")).contents().truncated.sum() == 4


@pytest.mark.parametrize("name", ["done", "dones"])
@pytest.mark.parametrize("dropped", [(), ("next_observations",)])
@pytest.mark.parametrize("timeouts", [False, True])
def test_dones_give_the_ends_that_no_other_flag_does(name, dropped, timeouts):
    data = without(episodes([3, 4, 2, 3], ["timeout", "terminal", "timeout", "open"]), *dropped)
    given = without(data, "timeouts") | {name: data["terminals"] | data["timeouts"]}
    if timeouts:
        given["timeouts"] = np.zeros(12)
    assert_same(from_dataset(given), from_dataset(data))
    assert_refused(online(), given | {name: np.zeros(11)}, f"{name} has 11 steps")


@pytest.mark.parametrize(
    ("flag", "name"),
    [("timeouts", name) for name in ("truncation", "Timeout", "TimeLimit.truncated", "is_last")]
    + [("terminals", name) for name in ("terminal", "termination", "is_terminal")],
)
def test_a_name_that_looks_like_a_missing_flag_is_refused(flag, name):
    data = some()
    assert_refused(online(), without(data, flag) | {name: data[flag]}, f"'{name}' seems to mark")
    assert_same(from_dataset(data | {name: data[flag]}), from_dataset(data))
    assert len(from_dataset(without(data, flag) | {"terminal_observation": data["observations"]}))


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "terminals"])
def test_hidden_entries_are_refused(name, envs, small_pieces):
    data = without(some(), "next_observations")
    masked = data | {name: np.ma.array(data[name], mask=False)}
    assert_same(from_dataset(masked, num_envs=envs), from_dataset(data, num_envs=envs))
    masked[name][40] = np.ma.masked
    assert_refused(online(), masked, f"{name} is a masked array")
    with pytest.raises(ValueError, match=f"{name} is a masked array"):
        from_dataset(masked, num_envs=envs)


def test_an_episodes_reward_that_overflows_is_refused():
    data = episodes([3], ["terminal"])
    episode = SimpleNamespace(id=7, observations=np.zeros((4, 2, 2)), actions=data["actions"])
    episode.terminations, episode.truncations = data["terminals"], data["timeouts"]
    episode.rewards = np.array([0, 1e300, 0])
    dataset = SimpleNamespace(iterate_episodes=lambda *_: [episode], episode_indices=[7])
    assert_refused(online(), dataset, "episode 7, reward holds 1e.300, which overflows")


def test_a_warning_comes_when_most_steps_look_like_resets():
    data = episodes([20, 20], ["timeout", "terminal"])
    noisy = data | {"next_observations": data["next_observations"] + 1e-4}
    for load in (from_dataset, online().add_dataset):
        with pytest.warns(RuntimeWarning, match="39 of the dataset's 39.*'timeouts'") as caught:
            load(without(noisy, "timeouts"))
        assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for quiet in (noisy, without(data, "timeouts")):
            assert from_dataset(quiet).contents().truncated.sum() == 1


def online(**options):
    buffer = rc.ReplayBuffer(600, num_envs=2, **options)
    play(buffer, [5, 5], first=100)
    return buffer


FORMS = {
    "float64": lambda d: {k: v if k == "actions" else v.astype(np.float64) for k, v in d.items()},
    "columns": lambda d: d | {k: d[k][:, None] for k in ("rewards", "terminals", "timeouts")},
    "integer flags": lambda d: d | {k: d[k].astype(np.uint8) for k in ("terminals", "timeouts")},
    "tensors": lambda d: {k: torch.from_numpy(v) for k, v in d.items()},
    "lists": lambda d: {k: v.tolist() for k, v in d.items()},
    "strided": lambda d: {k: np.asfortranarray(v[::-1])[::-1] for k, v in d.items()},
    "big-endian": lambda d: {k: v.astype(v.dtype.newbyteorder(">")) for k, v in d.items()},
    "our names": lambda d: dict(zip(FIELDS, d.values(), strict=False)),
    "Minari's flags": lambda d: (
        without(d, "terminals", "timeouts")
        | {"terminations": d["terminals"], "truncations": d["timeouts"]}
    ),
    "other entries": lambda d: d | {"infos/goal": np.zeros(3), "metadata": {"by": "x"}, 7: None},
}


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize("form", FORMS)
def test_data_as_users_have_it_gives_the_same_rows(form, envs):
    given, options = FORMS[form](some()), {"like": online(), "num_envs": envs}
    assert_same(from_dataset(given, **options), from_dataset(some(), **options))
    np.testing.assert_equal(
        *({k: np.asarray(v) for k, v in d.items()} for d in (given, FORMS[form](some())))
    )


def test_nested_fields_and_extras():
    data = some()
    obs, action = data["observations"], data["actions"]
    nested = {"observations": {"a": obs, "b": (action, obs[:, 0])}, "extras": {"id": action}}
    rows = from_dataset(without(data, "next_observations") | nested, num_envs=3).contents()
    plain = from_dataset(without(data, "next_observations"), num_envs=3).contents()
    assert torch.equal(rows.next_obs["a"], plain.next_obs)
    assert torch.equal(rows.obs["b"][0], plain.action)
    assert torch.equal(rows.extras["id"], plain.action)


def test_a_tensordict_is_a_mapping():
    tensordict = pytest.importorskip("tensordict")
    data = tensordict.TensorDict(some(), [len(some()["rewards"])])
    assert_same(from_dataset(data), from_dataset(some()))


def test_like_gives_a_buffer_that_mixes():
    own = online(n_step=3, gamma=0.5, storage_dtypes={"obs": torch.bfloat16})
    demos = from_dataset(FORMS["float64"](some()), like=own, priority=rc.Uniform())
    assert (demos.n_step, demos.gamma, demos.num_envs) == (3, 0.5, 1)
    assert "obs: bfloat16" in repr(demos)
    batch = rc.Mix([demos, own]).sample(32)
    assert batch.obs.dtype == torch.float32
    assert (batch.action < 100_000).sum() == 16
    assert from_dataset(some(), like=own, n_step=1).n_step == 1
    with pytest.raises(TypeError, match=r"like is a dict\. Pass an rc\.ReplayBuffer"):
        from_dataset(some(), like={})


def test_like_gives_its_devices_and_tensors_may_be_anywhere(fast_backend):
    own = online(device=fast_backend.device, sample_device="cpu")
    data = {name: torch.from_numpy(array).to(own.device) for name, array in some().items()}
    demos = from_dataset(data, like=own, num_envs=3, backend=fast_backend.name)
    assert (demos.device, demos.sample_device) == (own.device, own.sample_device)
    assert_same(demos, from_dataset(some(), num_envs=3))


# Refusals


def changed(name, step, value, dtype):
    def change(data):
        data[name] = data[name].astype(dtype)
        data[name][step] = value
        return data

    return change


FAULTS = {
    r"no actions\. Its keys are \['observations'": lambda d: without(d, "actions"),
    "no observations": lambda d: without(d, "observations"),
    "no rewards": lambda d: without(d, "rewards"),
    "no end flag": lambda d: without(d, "terminals", "timeouts"),
    "end flag is 'dones'": lambda d: without(d, "terminals") | {"dones": d["terminals"]},
    "both 'obs' and 'observations'": lambda d: d | {"obs": d["observations"]},
    r"actions has 7 steps, but its rewards has \d+": lambda d: d | {"actions": d["actions"][:7]},
    "timeouts has 7 steps": lambda d: d | {"timeouts": d["timeouts"][:7]},
    r"rewards has shape \[\d+, 2\]": lambda d: d | {"rewards": d["observations"][:, 0]},
    "rewards is nested": lambda d: d | {"rewards": {"task": d["rewards"]}},
    "rewards is a single value": lambda d: d | {"rewards": 1.0},
    "actions has dtype <U": lambda d: d | {"actions": d["actions"].astype(str)},
    "next_observations has shape": lambda d: d | {"next_observations": d["rewards"]},
    "terminals holds 0.5 at step 140": changed("terminals", 140, 0.5, float),
    "timeouts holds nan at step 140": changed("timeouts", 140, np.nan, float),
    "obs holds 1000000.0, which overflows": changed("observations", -1, 1e6, np.float32),
    "action has dtype torch.float64": changed("actions", 0, 0.5, float),
    r"action of shape \[1\], but the buffer's rows have action of shape \[\]": lambda d: (
        d | {"actions": d["actions"][:, None]}
    ),
    r"rows have no extras\['id'\]": lambda d: d | {"extras": {"id": d["actions"]}},
    "no transitions": lambda d: {name: array[:0] for name, array in d.items()},
    r"source is 'demos\.npz'\. Pass .*numpy\.load": lambda d: "demos.npz",
    "has room for 590": lambda d: some(80),
}


def assert_refused(buffer, dataset, message):
    before = buffer.state_dict()
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        buffer.add_dataset(dataset)
    arrays = [torch.utils._pytree.tree_leaves(state) for state in (before, buffer.state_dict())]
    for old, new in zip(*arrays, strict=True):
        assert torch.equal(old, new) if torch.is_tensor(old) else old == new


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_and_changes_nothing(message, small_pieces):
    buffer = online(n_step=3, retention=rc.KeepAll(), storage_dtypes={"obs": torch.float16})
    assert_refused(buffer, FAULTS[message](some(20)), message)
    with pytest.raises((ValueError, TypeError), match=message):
        from_dataset(FAULTS[message](some(20)), 590, like=buffer)


def test_a_refused_dataset_does_not_fix_the_fields(small_pieces):
    buffer = rc.ReplayBuffer(600, storage_dtypes={"obs": torch.float16})
    assert_refused(buffer, changed("observations", -1, 1e6, np.float32)(some()), "overflows")
    buffer.add(np.zeros((1, 9)), [0], [0], np.zeros((1, 9)), [False])
    assert len(buffer) == 1


def resize_as_told(buffer, data):
    with pytest.raises(ValueError, match=r"Call resize\(\d+\) first") as refusal:
        buffer.add_dataset(data)
    buffer.resize(int(str(refusal.value).rpartition("(")[2].partition(")")[0]))


def test_the_capacity_that_a_refusal_names_is_enough():
    buffer, data = online(n_step=3, retention=rc.KeepAll()), some(80)
    resize_as_told(buffer, data)
    buffer.add_dataset(data)
    assert buffer.capacity - 1 <= len(buffer) == 10 + len(data["rewards"])


@pytest.mark.parametrize("envs", [1, 3])
@pytest.mark.parametrize("dim", [0, -1])
def test_short_episodes_get_the_frames_that_they_need(dim, envs, small_pieces):
    data, options = some(150, longest=4), {"frames": rc.SharedFrames(2, dim=dim), "num_envs": envs}
    if dim:
        data |= {k: data[k].swapaxes(1, 2) for k in ("observations", "next_observations")}
    demos = from_dataset(data, **options)
    assert torch.equal(demos.contents().next_obs, torch.from_numpy(data["next_observations"]))
    assert demos.stats()["frame_fill"] > 0.85

    buffer = rc.ReplayBuffer(len(demos) + 9, retention=rc.KeepAll(), **options)
    buffer.add_dataset({name: array[:3] for name, array in data.items()})
    assert_refused(buffer, data, "more shared frames")
    resize_as_told(buffer, data)
    buffer.add_dataset(data)
    assert len(buffer) == len(demos) + 3


class Watched:
    """An array as a file would give it, which notes its reads and can be interrupted."""

    def __init__(self, array, allowed=10**9):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads, self.allowed = [], allowed

    def __getitem__(self, steps):
        if len(self.reads) == self.allowed:
            raise KeyboardInterrupt
        self.reads.append(self.array[steps].nbytes)
        return self.array[steps]


def test_an_interrupt_leaves_closed_episodes(small_pieces):
    data = episodes([200], ["open"])
    online().add_dataset(data | {"actions": (watched := Watched(data["actions"]))})
    buffer = online(n_step=3)
    with pytest.raises(KeyboardInterrupt):
        buffer.add_dataset(data | {"actions": Watched(data["actions"], len(watched.reads) - 1)})
    assert 10 < len(buffer) < 210
    play(buffer, [5, 5], first=300)
    rows = buffer.contents()
    assert torch.equal(rows.obs[:, 1, 0], rows.next_obs[:, 1, 0])


# Files


def write_hdf5(path, data, **options):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in data.items():
            file.create_dataset(name, data=array, **options)


def opened(path):
    return np.load(path) if path.suffix == ".npz" else pytest.importorskip("h5py").File(path)


WRITERS = {
    "plain.npz": lambda path, data: np.savez(path, **data),
    "compressed.npz": lambda path, data: np.savez_compressed(path, **data),
    "fortran.npz": lambda path, data: np.savez(
        path, **{name: np.asfortranarray(array) for name, array in data.items()}
    ),
    "plain.hdf5": lambda path, data: write_hdf5(path, data, fletcher32=True),
    "compressed.hdf5": lambda path, data: write_hdf5(path, data, compression="gzip"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_give_the_rows_of_their_arrays(name, tmp_path, small_pieces):
    for data in (some(40), without(some(40), "next_observations")):
        WRITERS[name](tmp_path / name, data | {"infos/goal": np.zeros(3)})
        with opened(tmp_path / name) as file:
            for envs in (1, 6):
                assert_same(from_dataset(file, num_envs=envs), from_dataset(data, num_envs=envs))


@pytest.mark.parametrize("name", WRITERS)
def test_a_large_file_is_read_in_pieces_and_damage_deep_inside_adds_nothing(
    name, tmp_path, monkeypatch
):
    monkeypatch.setattr(sources, "PIECE_BYTES", 1 << 18)
    path, obs = tmp_path / name, np.zeros((2000, 2000), np.float32)
    obs[:, ::50] = np.random.default_rng(0).random((2000, 40))
    flat = np.zeros(2000)
    WRITERS[name](path, {"action": flat, "reward": flat, "terminated": flat, "obs": obs})
    buffer = rc.ReplayBuffer(4200, num_envs=3)
    buffer.add(obs[:3], flat[:3], flat[:3], obs[:3], flat[:3])
    with opened(path) as file:
        tracemalloc.start()
        buffer.add_dataset(file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert len(buffer) == 3 + 1999
    assert peak < obs.nbytes / 3

    with path.open("r+b") as file:
        file.seek(path.stat().st_size * 9 // 10)
        file.write(bytes(range(1, 200)))
    with opened(path) as file:
        assert_refused(buffer, file, "obs cannot be read.*may be damaged")


def test_an_npz_is_never_unpickled_and_must_be_open(tmp_path):
    np.savez(tmp_path / "a.npz", **some() | {"observations": {"arm": np.zeros(3)}})
    with np.load(tmp_path / "a.npz", allow_pickle=True) as file:
        assert_refused(online(), file, "dtype object.*'observations/position'")
    assert_refused(online(), file, r"closed \.npz")


# Minari


@pytest.fixture
def minari(tmp_path, monkeypatch):
    pytest.importorskip("h5py")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about a missing author and the like
        yield pytest.importorskip("minari")


def collect(minari, nested):
    """Random CartPole through Minari's collector, and the same steps as the env gave them."""
    import gymnasium as gym

    env = gym.make("CartPole-v1", max_episode_steps=18)
    if nested:
        box = gym.spaces.Box(-np.inf, np.inf, (2,))
        space = gym.spaces.Dict(pole=box, cart=box)
        env = gym.wrappers.TransformObservation(
            env, lambda o: {"pole": o[2:], "cart": o[:2]}, space
        )
    env, steps = minari.DataCollector(env), []
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=200):
        after, reward, terminated, truncated, _ = env.step(action)
        steps.append({"actions": action, "rewards": reward})
        steps[-1] |= {"terminals": terminated, "timeouts": truncated}
        for name, value in (("observations", obs), ("next_observations", after)):
            steps[-1] |= {f"{name}/{k}": v for k, v in value.items()} if nested else {name: value}
        obs = env.reset(seed=len(steps))[0] if terminated or truncated else after
    env.create_dataset("cartpole/random-v0")
    env.close()
    flat = {name: np.array([step[name] for step in steps]) for name in steps[0]}
    return minari.load_dataset("cartpole/random-v0"), flat, env


@pytest.mark.parametrize("nested", [False, True])
def test_minari_npz_and_hdf5_give_the_same_rows(minari, nested, tmp_path, small_pieces):
    dataset, flat, env = collect(minari, nested)
    assert flat["terminals"].any() and flat["timeouts"].any()
    for name in ("plain.npz", "plain.hdf5"):
        WRITERS[name](tmp_path / name, flat)
    own = rc.ReplayBuffer.from_env(env, 100, n_step=3)
    for options in ({}, {"num_envs": 5, "like": own}, {"num_envs": 3, "capacity": 900}):
        demos = from_dataset(dataset, **options)
        assert len(demos) == 200
        for name in ("plain.npz", "plain.hdf5"):
            with opened(tmp_path / name) as file:
                assert_same(demos, from_dataset(file, **options))

    chosen = dataset.filter_episodes(lambda episode: episode.id % 2 == 1)
    actions = np.concatenate([episode.actions for episode in chosen])
    assert from_dataset(chosen, num_envs=2).contents().action.tolist() == actions.tolist()


def test_minari_episodes_are_closed_and_checked(minari):
    from gymnasium.spaces import Box, Discrete
    from minari.data_collector import EpisodeBuffer

    def episode(observations):
        obs, flags = np.zeros((observations, 2, 2), np.float32), [False] * 3
        steps = {"actions": [0, 1, 0], "rewards": [1.0] * 3}
        return EpisodeBuffer(observations=obs, **steps, terminations=flags, truncations=flags)

    dataset = minari.create_dataset_from_buffers(
        "unflagged-v0",
        [episode(4), episode(4), episode(3)],
        observation_space=Box(-1, 1, (2, 2)),
        action_space=Discrete(2),
    )
    assert_refused(online(), dataset, "observations in episode 2 has 3 entries")
    whole = dataset.filter_episodes(lambda episode: episode.id < 2)
    assert from_dataset(whole).contents().truncated.tolist() == [False, False, True] * 2


def test_the_library_imports_neither_minari_nor_h5py():
    code = "import sys, replaycompact; print({'minari', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
