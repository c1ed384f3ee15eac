"""What a worker and its supervisor tell each other: the files in a job's folder, and one signal."""

import signal

JOB_FILE = "job"
OUTPUT_FILE = "output"
STARTED_FILE = "started"  # the script has begun, and its time counts
ENDING_FILE = "ending"  # the script is over, and the trace is being written
FAULT_FILE = "fault"  # Python's stack at a crash or a hang in native code
TRACE_FILE = "trace"

# Tells a worker to write its trace and exit. Not SIGUSR1, which scripts use themselves.
# Windows lacks it, and must still import this module to reach the runner's refusal.
TIMEOUT_SIGNAL = getattr(signal, "SIGVTALRM", signal.SIGTERM)
