"""The reference loops: plain scripts that import nothing from buglab."""
