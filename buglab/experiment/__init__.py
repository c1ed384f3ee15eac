"""Private. Run a reference, measure its noise, run a variant, and judge it."""
