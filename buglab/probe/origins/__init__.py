"""Following data from the statement that made it to the model, in a run of its own."""
