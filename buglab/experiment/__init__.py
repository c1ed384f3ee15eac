"""Private. Run a reference, prove that it repeats, run a variant, and judge it.

`runs.LiveRun` starts a job and measures its `noise`; `LiveRun.variant` starts an edited copy; and
`verdicts.judge` says what the edit did. `diff`, the lab and `orderings` are users of these.
"""
