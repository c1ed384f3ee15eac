"""Watches a script from inside the worker, by wrapping torch's functions.

The probe must leave weights, random numbers, output, warnings and object lifetimes as they would be
without it, and it makes no collective. The tests run scripts both ways and compare. Only `setup`,
and the runs that are experiments, change a script's behaviour. If the probe fails on a call, the
call goes ahead and the trace gets a note.
"""
