"""A job's private write area. docs/isolation.md says what holds.

`plan` says what is really written. `kernel` confines a new process to that, with `mounts` (overlays
that make other writes private), `landlock` (which refuses the rest) and `refusals` (which names
what was refused). `installation` is the part inside the worker. Where there are no overlays, it
switches on the `view`, which redirects Python's own file functions.
"""
