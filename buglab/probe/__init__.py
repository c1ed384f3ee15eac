"""Watches a script from inside the worker, by wrapping torch's functions."""
