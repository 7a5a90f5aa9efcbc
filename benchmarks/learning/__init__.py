"""What retention does to learning. Run it with `python -m benchmarks.learning`."""
