"""Runs a reference script, checks that it is reproducible, then runs variants and judges them.

`runs.LiveRun` starts a job and measures its `noise`; `LiveRun.variant` starts an edited copy; and
`verdicts.judge` says what the edit did. `diff`, the lab and `orderings` all use these.
"""
