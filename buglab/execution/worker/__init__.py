"""Runs one job under the probe, inside the worker process and its ranks. Start at `process`."""
