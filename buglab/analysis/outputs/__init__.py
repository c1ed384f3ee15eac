"""Read what a run prints and writes, and sort it into noise, results, settings and series."""
