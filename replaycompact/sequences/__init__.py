"""Windows of consecutive steps as rows.

A step goes from `buffer` through `intake`, which checks it, to `collector`, whose kernels add it to
the `open_windows`. `windows` describes a finished one.
"""
