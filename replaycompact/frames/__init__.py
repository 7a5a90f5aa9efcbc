"""Shared frames: rows hold the cells of their frames in a pool, in place of whole stacks.

`stage` turns a step's stacks into cells on its way in, and `store` turns them back. `cells` finds
the frames that no row needs any more, and `evict` chooses rows so that few frames suffice.
`gauge` tells `store` when the pool may be full.
"""
