"""Experiments that run a real batch through the real model again, changed in one way."""
