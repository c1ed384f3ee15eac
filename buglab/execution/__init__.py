"""Private. Jobs, the processes that run them, and their isolation and limits."""
