"""`python -m buglab`, which is the same as `buglab`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working directory first, where the user's `random.py` would hide Python's.
    if not sys.flags.safe_path and sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from buglab.cli import main

    sys.exit(main())
