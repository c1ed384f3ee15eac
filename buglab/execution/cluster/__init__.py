"""Runs jobs on a Ray cluster. Start reading at `ray_runner`."""
