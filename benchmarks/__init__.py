"""What buglab costs. `python -m benchmarks` prints the tables of docs/figures.md."""
