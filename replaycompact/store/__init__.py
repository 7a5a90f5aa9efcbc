"""The row store: named fields, keys, priorities and retention, with no notion of a transition."""
