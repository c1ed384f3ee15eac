"""Private. The parts of `RayRunner`: the connection, the hardware, and the project's trip."""
