"""Private. `check`, `diff` and `record`: running a user's loop, and judging the runs."""
