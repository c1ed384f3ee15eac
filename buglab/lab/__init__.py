"""Run `buglab run`: train each correct loop and each mutant of it, and record the verdicts."""
