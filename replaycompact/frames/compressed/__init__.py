"""`SharedFrames(compress=True)`: each cell holds only how its frame differs from a base frame.

`records` is the format, `heap` the memory that records lie in, and `staging` the last step's frames
as they came. `frames` puts the three together for the codec.
"""
