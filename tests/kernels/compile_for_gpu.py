"""Compiles every Triton kernel for a GPU that is not here, and prints what it built as JSON.

The library's own launchers are driven through Triton's own JIT, so the arguments, and how they
are specialized, are those of a real call. Only the launch itself is left out. This is a program
of its own because the interpreter, which the other tests use, replaces the compiler.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

import replaycompact as rc
from replaycompact import kernels
from replaycompact.frames import on_triton
from replaycompact.frames.compressed import on_triton as compressed
from replaycompact.frames.compressed.heap import Heap
from replaycompact.frames.compressed.records import Format
from replaycompact.frames.compressed.slabs import Extent
from replaycompact.frames.compressed.staging import Staging
from replaycompact.frames.pool import Part, Pool, Stacks, frame_bytes
from replaycompact.kernels.on_triton import launch
from replaycompact.kernels.on_triton.select import SHORT_LANE
from replaycompact.store import rows

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class AbsentGpu:
    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class ByReward(rc.Retention):
    def score(self, rows):
        return rows.reward


def compact(envs, slots, keep, dtype=torch.float32, **options):
    fields = [torch.zeros(envs, slots, *row) for row in [(64,), (16,), ()]]
    rc.compact_(fields, torch.zeros(envs, slots, dtype=dtype), keep, **options)


def compact_odd_layouts():
    fields = [
        torch.zeros(9, 2, 3, dtype=torch.uint8).transpose(0, 1),
        torch.zeros(2, 9, 5, 7, 8, dtype=torch.bfloat16)[:, :, 1:4, ::2],
        torch.zeros(2, 9, 4, 84, 84, dtype=torch.uint8),
    ]
    rc.compact_(fields, torch.zeros(9, 2, dtype=torch.float16).T, 4, lengths=[9, 7])
    five = [torch.zeros(2, 9) for _ in range(5)]
    rc.InplacePERCompactor(1, 1).compact(*five, torch.zeros(2, 9, dtype=torch.int8), 4)


def use_store(envs, capacity, batch, steps, masked=False, **options):
    buffer = rc.ReplayBuffer(capacity, num_envs=envs, **options)
    obs, action = torch.zeros(envs, steps, 64), torch.zeros(envs, steps, 16)
    number, flag = torch.zeros(envs, steps), torch.zeros(envs, steps, dtype=torch.bool)
    fields = obs, action, number, obs, flag
    for step in range(steps):
        given = {"td_error": number[:, step], "mask": flag[:, step]} if masked else {}
        buffer.add(*[field[:, step] for field in fields], **given)
    if masked:
        buffer.extend(*fields, td_error=number, mask=flag)
        if buffer.n_step > 1:
            buffer.end_episodes()
    else:
        keys = buffer.sample(batch).key.zero_()
        buffer.update_priorities(keys, torch.zeros(batch))
        buffer.get(keys)
    buffer.compact(envs * (steps - 1))


def share_frames(envs, batch, stack=4, size=84 * 84, run=84 * 84, mask=None):
    part = Part(0, size, run)
    pool = Pool(
        envs,
        16 + batch,
        stack,
        [part],
        torch.zeros((1 + envs * (16 + batch)) * frame_bytes([part]), dtype=torch.uint8),
    )
    stacks = Stacks(torch.zeros(envs, stack * size, dtype=torch.uint8), run)
    on_triton.share(pool, [(stacks, stacks)], mask)
    outs = torch.zeros(2, batch, stack * size, dtype=torch.uint8).unbind()
    on_triton.assemble(pool, part, torch.zeros(2, batch, stack, dtype=torch.int32), outs)


def compress_frames(envs, batch, stack=4, size=84 * 84, run=84 * 84, mask=None):
    part, cells = Part(0, size, run), 16 + batch
    pool, form = (
        Pool(envs, cells, stack, [part], torch.zeros(0, dtype=torch.uint8)),
        Format.of(size),
    )
    extent = Extent.of(form.size, envs * cells, None)
    heap = Heap(form, envs, cells, extent, pool.device, compressed.copy)
    compressed.compress(pool, Staging(pool, form.size), heap, mask)
    outs = torch.zeros(2, batch, stack * size, dtype=torch.uint8).unbind()
    compressed.assemble(pool, heap, part, torch.zeros(2, batch, stack, dtype=torch.int32), outs)
    places = torch.zeros(batch, dtype=torch.int64)
    compressed.copy(heap.slabs, places, heap.slabs, places, places)


def cut_windows(envs, overlap=0, *, plain=True):
    buffer = rc.SequenceBuffer(4 * envs, overlap + 1, overlap, num_envs=envs)
    obs = flag = torch.zeros(envs, dtype=torch.bool)
    options = {}
    if not plain:
        obs = {"pixels": torch.zeros(envs, 4, 84, 84, dtype=torch.uint8), "flag": flag}
        options = {"state": (torch.zeros(envs, 64), torch.zeros(envs, 3).half()), "mask": flag}
    buffer.add(obs, flag, flag, obs, flag, **options)


def use_history():
    for frame in (torch.zeros(64, 6), torch.zeros(64, 33, 33, 3, dtype=torch.uint8)):
        history, every = rc.HistoryBuffer(12, 64), torch.ones(64, dtype=torch.bool)
        history.append(frame)
        history.append(frame, mask=every)
        history.reset(every)


WIDE = {
    "ptx": (r"ld\.global\.v(4\.b32|2\.b64)", r"st\.global\.v(4\.b32|2\.b64)"),
    "amdgcn": ("global_load_dwordx4", "global_store_dwordx4"),
}


def lines_from(code, file):
    """The instructions that a source file gave rise to, by the line table."""
    number = re.search(rf'\.file\s+(\d+) .*[/"]{file}"', code)
    stretches = re.split(r"\.loc\s+", code)[1:]
    return "".join(part for part in stretches if number and part.split()[0] == number[1])


def describe(kernel):
    form = "ptx" if "ptx" in kernel.asm else "amdgcn"
    code = kernel.asm[form]
    if form == "amdgcn":
        spilled = int(re.search(r"\.vgpr_spill_count:\s*(\d+)", code)[1])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    copies = lines_from(code, "rows.py")
    return {
        "name": kernel.name,
        "spilled": spilled,
        "wide": [len(re.findall(access, code)) for access in WIDE[form]],
        "wide_in_rows": [len(re.findall(access, copies)) for access in WIDE[form]],
    }


def main():
    triton.runtime.driver.set_active(AbsentGpu(TARGETS[sys.argv[1]]))
    kernels.backend_name = rows.backend_name = lambda name, device: "triton"
    built, run = {}, triton.JITFunction.run

    def build(function, *args, **options):
        kernel = run(function, *args, **options | {"warmup": True})
        built[kernel.hash] = kernel

        def relaunch(grid, later):
            chosen = run(function, *later, **options | {"warmup": True})
            assert chosen is kernel, f"our look-up reused a {kernel.name} that Triton would not"

        return relaunch

    triton.JITFunction.run, launch._launcher = build, lambda relaunch, index: relaunch
    torch.cuda.current_device = lambda: 0
    launch.try_out(torch.device("cpu"))
    for mode in ("tail", "discard"):
        compact(32, 1024, 512, evicted=mode)
    compact(1, SHORT_LANE + 16, 4096)
    use_store(32, 1_000_000, 256, steps=2)
    share_frames(8, 32)
    compress_frames(8, 32)
    cut_windows(8)
    usual = len(built)

    # Only sizes change here, in the ways that Triton tells apart: 1, multiples of 16, the rest.
    # A short lane's selection is compiled for its length, rounded up to a power of two.
    compact(1, 1001, 1)
    compact(7, 513, 333, evicted="discard")
    compact(3, 3 * SHORT_LANE + 1, 1)
    use_store(33, 999_999, 1, steps=3)
    use_store(48, 900_000, 1001, steps=17)
    use_store(32, 1_000_000, 256, steps=2, masked=True)
    share_frames(1, 1)
    share_frames(16, 33)
    compress_frames(1, 1)
    compress_frames(16, 33)
    cut_windows(1)
    cut_windows(16)
    recompiled = [kernel.name for kernel in list(built.values())[usual:]]

    compact_odd_layouts()
    compact(2, SHORT_LANE, 9, torch.int64)
    compact(1, SHORT_LANE + 16, 4096, torch.float64, lengths=[5000])
    by_buffer = rc.Proportional(normalize="buffer")
    use_store(4, 1000, 8, steps=2, retention=rc.KeepNewest(), priority=by_buffer)
    use_store(4, 1000, 8, steps=2, masked=True, retention=rc.KeepRandom())
    use_store(4, 1000, 8, steps=2, masked=True, retention=ByReward(), n_step=3)
    share_frames(2, 8, stack=3, size=105, run=3, mask=torch.ones(2, dtype=torch.bool))
    share_frames(2, 8, stack=1, size=1504, run=1504)
    compress_frames(2, 8, stack=3, size=105, run=3, mask=torch.ones(2, dtype=torch.bool))
    cut_windows(2, 5, plain=False)
    use_history()
    kernels_built = [describe(kernel) for kernel in built.values()]
    print(json.dumps({"kernels": kernels_built, "usual": usual, "recompiled": recompiled}))


if __name__ == "__main__":
    main()
