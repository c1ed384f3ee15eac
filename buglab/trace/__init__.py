"""Describes what one run of a script did, and stores that in a file."""
