"""Private. What runs inside a worker: the processes that run one job under the probe."""
