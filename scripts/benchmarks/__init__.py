"""The parts of scripts/benchmark.py. Each takes a size, `small` or `large`, and yields rows."""
