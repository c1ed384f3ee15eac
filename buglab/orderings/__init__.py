"""Run a training step with its statements in every order, and find which orders are valid."""
