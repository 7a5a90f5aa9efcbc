"""Compaction as the manual states it: a sort of Python numbers, and moves one at a time."""

import numpy as np
import torch


def raw(array):
    """A copy of an array's bytes, as uint8 [envs, slots, bytes]."""
    if isinstance(array, torch.Tensor):
        flat = torch.empty(array.numel(), dtype=array.dtype)
        flat.view(array.shape).copy_(array)
        data = flat.view(torch.uint8).numpy()
    else:
        data = np.frombuffer(array.tobytes(), np.uint8).copy()
    envs, slots = array.shape[:2]
    return data.reshape(envs, slots, data.size // max(envs * slots, 1))


def pairs_for(scores, keep, length):
    scores = scores[:length]
    best = sorted(
        range(length), key=lambda i: (1, 0) if scores[i] != scores[i] else (0, -scores[i])
    )
    kept = set(best[:keep])
    holes = [slot for slot in range(min(keep, length)) if slot not in kept]
    return list(zip(holes, sorted(slot for slot in kept if slot >= keep), strict=True))


def expected(fields, scores, keep, lengths=None, evicted="tail", magnitude=False):
    """The bytes of each field, and last of the scores, after a compaction."""
    results = [raw(array) for array in (*fields, scores)]
    for env, lane in enumerate(scores.tolist()):
        length = len(lane) if lengths is None else int(lengths[env])
        for hole, mover in pairs_for([abs(s) for s in lane] if magnitude else lane, keep, length):
            for result in results:
                if evicted == "tail" or result is results[-1]:
                    result[env, [hole, mover]] = result[env, [mover, hole]]
                else:
                    result[env, hole] = result[env, mover]
    return results


def assert_bytes(arrays, wanted):
    for array, data in zip(arrays, wanted, strict=True):
        np.testing.assert_array_equal(raw(array), data)
