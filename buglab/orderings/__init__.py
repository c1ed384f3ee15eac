"""Private. Judging every order of a training step's statements."""
