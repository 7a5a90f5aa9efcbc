"""The entries to share may be named as the observation names them."""

import enum

import numpy as np
import pytest

import replaycompact as rc

Sensor = enum.Enum("Sensor", {"CAMERA": "camera"}, type=str)
Slot = enum.Enum("Slot", {"CAMERA": 1}, type=int)


@pytest.mark.parametrize(
    ("entry", "key", "name"),
    [
        (Sensor.CAMERA, Sensor.CAMERA, "camera"),
        ("camera", Sensor.CAMERA, "camera"),
        (Slot.CAMERA, Slot.CAMERA, "1"),
        (1, np.int64(1), "1"),
        ("camera", np.str_("camera"), "camera"),
    ],
)
def test_enums_and_numpy_values_stand_for_their_plain_values(entry, key, name, tmp_path):
    buffer, video = rc.ReplayBuffer(8, frames=rc.SharedFrames(2, keys=[key])), np.arange(1, 4)[None]
    obs, after = ({entry: video[:, t : t + 2], "speed": np.ones((1, 3))} for t in (0, 1))
    buffer.add(obs, [0], [0.0], after, [False])
    buffer.save(tmp_path / "buffer.zip")
    for each in (buffer, rc.ReplayBuffer.load(tmp_path / "buffer.zip")):
        assert each.frames.keys == (name,) and each.stats()["frames"] == 3
        assert each.contents().next_obs[entry].tolist() == [[2, 3]]
