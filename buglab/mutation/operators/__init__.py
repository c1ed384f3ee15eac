"""The mutation operators, by family. Each topic's functions are followed by its entries."""
