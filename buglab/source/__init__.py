"""Reads and edits the user's scripts and notebooks, guided by the trace of a run.

Each event of a trace has a call stack. `script.py` finds that stack in the syntax tree:

    def train_step(batch):
        loss.backward()              # the inner Frame; Level 3
    for epoch in range(3):           # Level 0
        for batch in loader:         # Level 1
            train_step(batch)        # the outer Frame; Level 2

- A `CallPath` is one call stack, found in the source. Here it leads to `loss.backward()`.
- A `Frame` is one entry of that stack: the code that one function was running.
- A `Level` is one of the nested statements on the way, counted from the outside and through calls.
- A `Span` is the statement, or the few adjacent ones, that an edit acts on, with their events.
- A `Slot` is the gap just before or just after a statement, where code can be inserted.
- A `Carrier` renames the variables in code that moves to a slot, so that they mean the same there.

The worker imports `formats`, `coverage_markers` and `intervals`, so those must not import libcst.
"""
