"""Private. `buglab run`: from references, through mutants, to results."""
