"""Private. What one run of a script did, and its file format. Depends on nothing else here."""
