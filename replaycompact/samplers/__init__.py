"""Other ways to draw from buffers: slices, n-step returns, hindsight goals, and mixtures.

A *stretch* is a run of one env's consecutive stored rows that no episode's end or evicted row
breaks. Whatever a sampler joins to a drawn row comes from that row's stretch.
"""
