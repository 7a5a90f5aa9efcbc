"""Shared frames: a row holds the numbers of its frames in a pool, in place of whole stacks.

Start with `codec`, which turns stacks into those numbers and back. `pool` has the cells,
`contents` what is in them, and `cells` finds those that no row needs any more.
"""
