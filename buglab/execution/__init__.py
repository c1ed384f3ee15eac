"""Runs a `Job` in a process of its own, and returns its `Trace`.

A job passes through three processes: the caller's, a server and a worker.

1. `runner.LocalRunner.submit` queues it. Once the `scheduler` has room for it, a thread of the
   runner writes it into a new folder.
2. The `server`, which the runner starts on first use, starts a worker: a fork of itself with torch
   already imported, or a new interpreter. The kernel confines that worker (`isolation`).
3. `worker.process` runs the script under the probe, and writes the trace into the folder. If the
   job has several ranks, each writes a trace, and `rank_traces` combines them.
4. Meanwhile the `supervisor`, in the runner's thread, enforces the time and memory limits. It then
   loads the trace, or makes one if the worker died. The runner may retry under other conditions.

All these processes report to each other through the job's `status` log.
`cluster.ray_runner.RayRunner` sends each job to a Ray node, where the same steps run.
"""
