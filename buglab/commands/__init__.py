"""Carries out each command, from its first job to its last file.

The command line, the Python API (`api`) and the pytest fixture (`fixture`) all call these.
"""
