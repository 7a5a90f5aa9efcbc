"""The parts of `scripts/gpu_check.py`: its stages, the running of one, and the report."""
