"""Private. One family of catalogue entries in each module."""
