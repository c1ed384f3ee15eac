"""Reads a trace as a training run: its steps, evaluations, gradients, data and ending.

`buglab.rules` and `buglab.comparison` both start from this reading. Nothing here imports torch.
"""
