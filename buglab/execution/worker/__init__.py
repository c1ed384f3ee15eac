"""Private. What runs inside a worker: the process that runs one job under the probe."""
