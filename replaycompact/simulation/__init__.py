"""Each env's last few frames, and delayed ones, for a simulator's inner loop."""
