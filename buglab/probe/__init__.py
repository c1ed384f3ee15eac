"""Private. The only code that patches torch. It runs in the worker."""
