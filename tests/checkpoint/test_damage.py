"""A checkpoint that is not as it was written is refused, with the cause, and harms nothing."""

import json
import random
import zipfile

import pytest
import torch

import replaycompact as rc
from tests.checkpoint.runs import ENVS, assert_same, look, play, used


@pytest.fixture
def path(tmp_path):
    used().save(tmp_path / "buffer.zip")
    return tmp_path / "buffer.zip"


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    """Change the members and give them sound checksums."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    change(manifest, members)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in ({"manifest.json": json.dumps(manifest)} | members).items():
            archive.writestr(name, data)


def test_a_truncated_file(path):
    data = path.read_bytes()
    for size in (0, 2, 100, len(data) // 2, len(data) - 30, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"buffer.zip' is damaged: it is truncated"):
            rc.ReplayBuffer.load(path)


def test_an_altered_row_fails_its_checksum(path):
    data = bytearray(path.read_bytes())
    data[data.index(b'{"rows"') + 300] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"rows/000000.safetensors is altered \(Bad CRC"):
        rc.ReplayBuffer.load(path)


@pytest.mark.parametrize("share", [0.015, pytest.param(1.0, marks=pytest.mark.slow)])
def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing(path, share):
    data, chance = path.read_bytes(), random.Random(0)
    expected, refused = rc.ReplayBuffer.load(path).state_dict()["arrays"], 0
    places = chance.sample(range(len(data)), int(share * len(data)))
    for place in places:
        altered = bytearray(data)
        altered[place] ^= 1 << chance.randrange(8)
        path.write_bytes(altered)
        try:
            loaded = rc.ReplayBuffer.load(path)
        except ValueError as error:
            assert "damaged" in str(error) or "not a replaycompact checkpoint" in str(error)
            refused += 1
        else:
            assert_same(loaded.state_dict()["arrays"], expected)
    # Only ZIP's dates and the like are outside the checksums.
    assert refused > 0.8 * len(places)


ROWS, KEYS = "rows/000000.safetensors", "keys/000000.safetensors"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, _: m.update(version=5), "version 5, which is newer.*Upgrade"),
        (lambda m, _: m.update(version="1"), "version is '1'"),
        (lambda m, _: m.update(format="other"), "not a replaycompact checkpoint"),
        (lambda m, _: m.pop("settings"), "'settings' is missing"),
        (lambda m, _: m["arrays"]["rows"].update(shape=[10**12]), "bytes of arrays, but has"),
        (lambda m, _: m["arrays"]["rows"].update(dtype="load"), "'load' is not a dtype"),
        (lambda _, z: z.pop(ROWS), f"{ROWS} is missing"),
        (lambda _, z: z.update({ROWS: z[KEYS]}), "does not hold the tensor 'rows'"),
        (lambda _, z: z.update({ROWS: z[ROWS][:-1]}), "does not hold the tensor 'rows'"),
        (lambda _, z: z.update({KEYS: z[KEYS].replace(b"I64", b"F64")}), "holds torch.float64"),
    ],
)
def test_an_edited_file(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        rc.ReplayBuffer.load(path)


def test_files_of_other_kinds(path):
    rewrite(path, lambda *_: None, zipfile.ZIP_BZIP2)
    with pytest.raises(ValueError, match="other than deflate"):
        rc.ReplayBuffer.load(path)
    torch.save(used().state_dict(), path)
    with pytest.raises(ValueError, match=r"torch\.load, then to load_state_dict"):
        rc.ReplayBuffer.load(path)
    path.write_text("steps: 100")
    with pytest.raises(ValueError, match="not a ZIP"):
        rc.ReplayBuffer.load(path)
    with pytest.raises(ValueError, match="give a file's path to load"):
        used().load_state_dict(path)


def test_a_file_from_an_absent_gpu_loads_on_the_cpu(path):
    def from_gpu(manifest, _):
        manifest["settings"]["store"].update(device="cuda:99", backend="triton")
        manifest["settings"]["buffer"].update(sample_device="cuda:98")

    rewrite(path, from_gpu)
    for options in ({}, {"sample_device": "cpu"}):
        with pytest.raises(ValueError, match=r"device='cuda:9.'.*Pass device='cpu'"):
            rc.ReplayBuffer.load(path, **options)
    assert_same(look(rc.ReplayBuffer.load(path, device="cpu")), look(used()))


def put(tree, path, value):
    *parents, last = path
    for key in parents:
        tree = tree[key]
    tree[last] = value(tree) if callable(value) else value


STORE, BUFFER = ("settings", "store"), ("settings", "buffer")
FIELDS = (*STORE, "layout", "fields")


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (("arrays", "lengths", 0), 9, "length"),
        (("arrays", "lengths", 0), -1, "length"),
        (("arrays", "lengths", 0), 1, "'rows' is torch.uint8"),
        (("arrays", "counts", 0), 0, "length"),
        (("arrays", "counts", 0), 2**62, "count is out of range"),
        (("arrays", "keys", 0), -3, "key is not of its env"),
        (("arrays", "keys", 0), 1, "key is not of its env"),
        (("arrays", "keys", 0), 3 * 2**40, "key is not of its env"),
        (("arrays", "keys", 0), lambda keys: keys[ENVS], "same key"),
        (("arrays", "errors", 0), 0x7FC00000, "error is NaN"),
        (("arrays", "masses", 0), 0, "priority is not positive"),
        (("arrays", "masses", 0), torch.nan, "priority is not positive"),
        (("arrays", "law", 0), torch.nan, "priority.s parameters"),
        (("arrays", "law", 3), 2, "beta"),
        (("arrays", "counters", 3), -1, "counter"),
        (("arrays", "counters", 5), 1, "rows that were lost"),
        (("arrays", "pending.heads", 1), 3, "head of pending"),
        (("arrays", "pending.counts", 1), 3, "count of pending"),
        (("arrays", "pending.counts", 1), -1, "count of pending"),
        (("arrays", "keys"), lambda arrays: arrays["keys"].int(), "'keys' is torch.int32"),
        (("arrays", "rows"), None, "'rows' is a NoneType"),
        ((*STORE, "capacity"), 6, "length"),
        ((*STORE, "capacity"), 25, "capacity is 25"),
        ((*STORE, "num_envs"), 0, "num_envs is 0"),
        ((*STORE, "ring"), True, "ring is True"),
        ((*STORE, "backend"), "os", "backend is 'os'"),
        ((*STORE, "priority", "kind"), "os.system", "'os.system' is missing or unknown"),
        ((*STORE, "priority", "alpha"), -1, "alpha is -1"),
        ((*STORE, "retention", "fraction"), 1, "fraction is 1"),
        ((*STORE, "layout"), None, "no layout"),
        ((*STORE, "layout", "row_bytes"), 8, "row_bytes"),
        ((*FIELDS, 0, "columns", 0, "offset"), 10**6, "offsets"),
        ((*FIELDS, 0, "columns", 0, "shape"), [-2, -3], "an axis of obs"),
        ((*FIELDS, 0, "structure"), None, "do not match its structure"),
        ((*FIELDS, -1, "columns", 0, "stored"), "int32", "not that of a transition"),
        ((*BUFFER, "n_step"), 10**12, "'pending.rewards'"),
        ((*BUFFER, "gamma"), 2, "gamma is 2"),
    ],
)
def test_an_unsound_state_changes_nothing(where, value, message):
    state = used(12).state_dict()
    put(state, where, value)
    buffer = used(5)
    with pytest.raises(ValueError, match=f"The state dict is damaged: .*{message}"):
        buffer.load_state_dict(state)
    assert_same(play(buffer, range(5, 8)), play(used(5), range(5, 8)))


def test_a_rings_keys_must_lie_in_their_slots():
    buffer = used(retention=rc.KeepNewest())
    state = buffer.state_dict()
    state["arrays"]["keys"] = state["arrays"]["keys"].roll(ENVS)
    with pytest.raises(ValueError, match="out of place in the ring"):
        buffer.load_state_dict(state)


def test_a_state_for_other_envs_or_fields_is_refused():
    state, other = used().state_dict(), rc.ReplayBuffer(6, num_envs=ENVS)
    with pytest.raises(ValueError, match="num_envs=3, not 2"):
        rc.ReplayBuffer(6, num_envs=2).load_state_dict(state)
    other.add(*[torch.zeros(ENVS)] * 5)
    with pytest.raises(ValueError, match=r"obs is absent in the state dict, but torch.float32"):
        other.load_state_dict(state)
    assert (len(other), other.capacity, other.n_step) == (ENVS, 6, 1)
