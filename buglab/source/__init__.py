"""Private. Reading and rewriting source files. Nothing here knows about training."""
