"""Shared frames: a row holds the numbers of its frames in a pool, in place of whole stacks.

Start with `codec`, which turns stacks into those numbers and back. `pool` has the cells,
`contents` what is in them, and `cells` finds those that no row needs any more.

On a GPU, `sample` takes one more launch for each shared entry. So does `add` with `stack=1` and one
entry of up to 64 KiB. Otherwise `add` takes three more, two for each further entry and one for
compression, and a channel-last stack is first transposed by torch. A compaction moves no frames.
"""
