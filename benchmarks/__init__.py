"""Speed, as ratios from one run. Each module is a command: python -m benchmarks.NAME --help."""
