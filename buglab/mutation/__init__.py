"""Private. The catalogue of mutants, and the operators that write them."""
