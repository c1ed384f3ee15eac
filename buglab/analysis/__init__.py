"""Private. What traces mean. Pure functions: nothing here runs a script or imports torch."""
