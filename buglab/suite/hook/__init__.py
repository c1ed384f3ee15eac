"""Private. What runs at the start of each Python process of a test command.

This folder is copied beside a generated `sitecustomize.py`. The tests' Python may be older than
buglab's and may not have buglab, so these files import only each other and the standard library.
"""
