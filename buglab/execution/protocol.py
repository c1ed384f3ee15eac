"""What a worker and its supervisor tell each other: the files in a job's folder, and one signal."""

import signal

JOB_FILE = "job"
OUTPUT_FILE = "output"
STARTED_FILE = "started"  # the script has begun, and its time counts
ENDING_FILE = "ending"  # the script is over, and the trace is being written
FAULT_FILE = "fault"  # Python's stack at a crash or a hang in native code
TRACE_FILE = "trace"

# The request to write down what has been seen so far. Scripts take SIGUSR1 for their own use.
WIND_UP = getattr(signal, "SIGVTALRM", signal.SIGTERM)
