"""Private. Moving statements: where they can go, and what their names are called there."""
