"""Interpret traces: apply rules to a run, or compare two. Nothing here imports torch."""
