"""Keeps a job from changing anything on another host. docs/isolation.md says what is guaranteed.

`policy` decides what may be sent. `guard` checks each request that a Python process sends, while
`hub`, `s3` and `remote_files` let the usual uploads succeed without sending them. Connections from
other code are paused by the kernel, and judged by `isolation.seccomp`.

Every Python that a job or a test command starts loads this package, even Python 3.8 without buglab.
So it uses only the standard library and relative imports.
"""
