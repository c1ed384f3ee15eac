"""Finds edits that mend what `check` found, and proves each by running the edited script.

`step_repairs` and `call_repairs` propose edits, `proof` judges a run with one of them, and `search`
repeats that until no proven fix is left. Nothing here writes to the user's files.
"""
