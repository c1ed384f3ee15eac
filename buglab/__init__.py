"""buglab."""
