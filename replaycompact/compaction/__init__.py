"""In-place compaction of arrays that the caller owns."""
