"""Speed, memory and Monte Carlo measurements. Run them with ``python -m benchmarks``."""
