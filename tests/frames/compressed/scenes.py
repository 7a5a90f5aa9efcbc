"""Streams whose frames compress."""

import numpy as np

import replaycompact as rc
from tests.frames.streams import Stream


class Scenes(Stream):
    """A few bytes change at each step, for one frame or for good. Now and then, all of them do."""

    def __init__(self, *arguments, cuts=0.03, **options):
        self.scene, self.cuts = None, cuts
        super().__init__(*arguments, **options)

    def new(self):
        if self.scene is None or self.rng.random() < self.cuts:
            self.scene = super().new()
        frame = self.scene.copy()
        for changed in (frame, self.scene):
            raw = changed.reshape(-1).view(np.uint8)
            places = self.rng.integers(len(raw), size=self.rng.integers(1, 2 + len(raw) // 100))
            raw[places] = self.rng.integers(256, size=len(places))
        return frame


def compressed(stack=4, **options):
    return rc.SharedFrames(stack, compress=True, **options)
