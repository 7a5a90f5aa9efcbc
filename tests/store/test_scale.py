"""Stores too large for 32-bit offsets or float32 counts, checked to their last row."""

import psutil
import pytest
import torch

import replaycompact as rc
from replaycompact.store.memory import free_bytes

pytestmark = pytest.mark.slow
ENVS, CHUNK = 4, 2**16


def fields(names, width):
    """Rows in which every field tells the row's name, to the last element."""
    wide = names.int()[..., None] + torch.arange(width, dtype=torch.int32, device=names.device)
    return names, wide, (names % 4096).float(), -names, names % 3 == 0


def error_of(names):
    """From 1 to 2, with no pattern that follows the slots."""
    return 1 + (names * 2654435761 % 2**23).float() / 2**23


def assert_whole(batch, width):
    found = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated
    assert all(map(torch.equal, found, fields(batch.obs, width)))


def assert_holds(buffer, names, errors, width):
    """The buffer has just these rows, `[envs, rows]` and oldest first, with these errors."""
    assert len(buffer) == names.numel()
    wanted = names.reshape(-1).split(CHUNK), errors.reshape(-1).split(CHUNK)
    for batch, some, their_errors in zip(buffer.chunks(CHUNK), *wanted, strict=True):
        assert torch.equal(batch.obs, some)
        assert torch.equal(buffer.priorities(batch.key), their_errors)
        assert_whole(batch, width)


def best(names, errors, keep):
    """Each lane's `keep` largest errors, the newer among equals, still oldest first."""
    ranks = errors.view(torch.int32).long() << 32 | names
    kept = ranks >= ranks.kthvalue(names.shape[1] - keep + 1, keepdim=True).values
    return names[kept].view(ENVS, keep), errors[kept].view(ENVS, keep)


# In the larger, the rows that survive compaction and resizing still pass both limits.
@pytest.mark.parametrize(
    ("rows", "width"), [(10_000_000, 1), (2**24 + 2**20, 26)], ids=["10M", "past-2GiB"]
)
@pytest.mark.parametrize("device", ["cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def test_every_operation_is_right_at_the_far_end(rows, width, device, tmp_path):
    needed = 3 * rows * (4 * width + 60)
    if min(psutil.virtual_memory().available, free_bytes(torch.device(device))) < needed:
        pytest.skip(f"needs {needed / 1e9:.0f} GB of free memory")
    slots, keep = rows // ENVS, rows // ENVS * 31 // 32
    priority, retention = rc.Proportional(alpha=1, beta=1, eps=0), rc.KeepTop(31 / 32, 0)
    buffer = rc.ReplayBuffer(
        rows, num_envs=ENVS, device=device, priority=priority, retention=retention, seed=0
    )

    # Write. The last step goes through `add`.
    names = torch.arange(rows, device=device).view(slots, ENVS).T.contiguous()
    errors = error_of(names)
    for some in names[:, :-1].split(CHUNK // ENVS, 1):
        buffer.extend(*fields(some, width), td_error=error_of(some))
    buffer.add(*fields(names[:, -1], width), td_error=errors[:, -1])
    assert (len(buffer), buffer.stats()["compactions"]) == (rows, 0)

    # Sample: evenly to the end, odd rows too.
    batch = buffer.sample(100_000)
    assert_whole(batch, width)
    assert ((batch.obs * 20 // rows).bincount(minlength=20) - 5000).abs().max() < 50
    assert 0.45 < (batch.obs[batch.obs > rows * 0.96] % 2).float().mean() < 0.55
    torch.testing.assert_close(batch.weight, error_of(batch.obs).min() / error_of(batch.obs))

    # Update: the very last row takes half of all the mass.
    *_, last = buffer.chunks(CHUNK)
    key, errors[-1, -1] = last.key[-1:], errors.double().sum()
    buffer.update_priorities(key, errors[-1:, -1])
    assert abs(int((buffer.sample(1000).obs == rows - 1).sum()) - 500) <= 2

    # Compact, by adding to full lanes: survivors from the far end fill holes everywhere.
    new = rows + torch.arange(ENVS, device=device)[:, None]
    buffer.add(*fields(new[:, 0], width), td_error=error_of(new[:, 0]))
    names, errors = best(names, errors, keep)
    names, errors = torch.cat([names, new], 1), torch.cat([errors, error_of(new)], 1)
    assert_holds(buffer, names, errors, width)

    # Resize down, which evicts, and then save and load.
    keep -= 1000
    buffer.resize(keep * ENVS)
    names, errors = best(names, errors, keep)
    if width > 1:
        assert len(buffer) > 2**24 and len(buffer) * (4 * width + 8 + 8 + 4 + 4) > 2**31
    buffer.save(path := tmp_path / "large.zip")
    following = buffer.sample(1000)
    del buffer
    buffer = rc.ReplayBuffer.load(path)
    path.unlink()
    assert torch.equal(buffer.sample(1000).key, following.key)

    # Resize up. Rows and keys have come through it all.
    buffer.resize(rows)
    assert_holds(buffer, names, errors, width)
    assert buffer.priorities(key).tolist() == [errors.max()]
    batch = buffer.sample(1000)
    assert_whole(batch, width)
    assert 500 <= (batch.key == key).sum() <= 510 and (batch.obs == rows - 1).sum() >= 500
