"""Shared frames: a row holds the numbers of its frames in a pool, in place of whole stacks.

Start with `codec`, which turns stacks into those numbers and back. `pool` is the memory, and
`cells` finds the frames that no row needs any more.
"""
