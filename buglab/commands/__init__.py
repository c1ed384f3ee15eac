"""Private. `run`, `orderings`, `mutants` and `report`, from their first job to their last file.

`check`, `diff` and `record` are in `buglab.gate`, because the API and the fixture share them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Given what is counted, it yields a function to call with how many are done and how many are known.
ShowProgress = Callable[[str], AbstractContextManager[Callable[[int, int], None]]]
