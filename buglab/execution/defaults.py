"""The limits on a job. `--help` shows them, so this module imports nothing."""

DEFAULT_STEPS = 2_000
SHORT_STEPS = 300  # the default under `--short`
MAX_STEPS = 100_000
DEFAULT_TIMEOUT = 600.0
MAX_THREADS = 1_024
MAX_RANKS = 16
