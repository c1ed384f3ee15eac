"""Private. Runs a `Job` in a process of its own, and returns its `Trace`.

A job passes through three processes: the caller's, a server and a worker.

1. `runner.LocalRunner.submit` queues it. A thread of the runner writes it into a new folder.
2. `launcher.Launcher` starts the server on first use, and sends it that folder's path.
3. `server` starts a worker: a fork of itself with torch already imported, or a new interpreter.
   It has the kernel confine the worker (`isolation`), and watches for a refused write.
4. `worker.process` completes the write area, runs the script under the probe, and
   writes the trace into the folder. `protocol` names the files there. In a job of several ranks it
   starts them (`worker.launch`), each writes a trace, and `rank_traces` makes one of them all.
5. `supervisor.Supervisor`, in the runner's thread, enforces the time and memory limits meanwhile.
   It then loads the trace, or makes one if the worker died without writing any.

`cluster.ray_runner.RayRunner` sends each job to a Ray node, where these same steps run.
"""
