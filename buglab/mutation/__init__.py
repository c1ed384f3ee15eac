"""Private. The catalogue of mutants, and the rewriting of source that makes them."""
