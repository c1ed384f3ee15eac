"""Gives a job a private write area. docs/isolation.md says what is guaranteed.

`plan` decides which paths are really written. `kernel` confines a new process to those, with
overlays and Landlock, and `seccomp` names the writes that are refused. `installation` then runs
inside the worker. Where there are no overlays it switches on the `view`, which redirects Python's
own file functions.
"""
