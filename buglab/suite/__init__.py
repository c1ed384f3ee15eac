"""Scores a user's test command against the mutants that change something. Start at `suite`."""
