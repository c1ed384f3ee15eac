"""Private. HTML pages and the other output formats."""
