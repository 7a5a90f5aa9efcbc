"""Compiles the window kernels for GPUs that are not here, and prints what it built.

It is a program of its own because the interpreter replaces the compiler.
"""

import sys

import torch
import triton

import replaycompact as rc
from replaycompact.sequences import on_triton
from tests.kernels.compile_for_gpu import TARGETS, AbsentGpu


def main():
    triton.runtime.driver.set_active(AbsentGpu(TARGETS[sys.argv[1]]))
    run = triton.JITFunction.run

    def build(function, *args, **options):
        print(run(function, *args, **options | {"warmup": True}).name)

    triton.JITFunction.run = build
    flag = torch.zeros(2, dtype=torch.bool)
    pixels = {"a": torch.zeros(2, 4, 84, 84, dtype=torch.uint8), "b": flag}
    for obs, overlap, state, mask in [
        (pixels, 5, (torch.zeros(2, 64), torch.zeros(2, 3).half()), flag),
        (torch.zeros(2), 0, None, None),
    ]:
        buffer = rc.SequenceBuffer(8, overlap + 1, overlap, num_envs=2, backend="torch")
        for _ in range(2):
            buffer.add(obs, flag, flag, obs, flag, state=state, mask=mask)
            buffer._cutter._append = on_triton.append


if __name__ == "__main__":
    main()
