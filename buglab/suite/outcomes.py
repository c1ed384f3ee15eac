"""What the tests made of one mutant, and keeping that for `--resume`."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from buglab.errors import UsageError
from buglab.execution.job import digest
from buglab.mutation.mutant import Mutant
from buglab.output_files import write_files

CAUGHT, MISSED = "caught", "missed"
TIMEOUT, NOT_REACHED, NOT_JUDGED = "timeout", "not reached", "not judged"


@dataclass(frozen=True)
class Outcome:
    status: str
    output: str


class OutcomeStore:
    """Lies among the stored jobs, which a run without `--resume` removes first."""

    def __init__(self, folder: Path, conditions: str) -> None:
        self._folder, self._conditions = folder, conditions

    def read(self, mutant: Mutant) -> Outcome | None:
        try:
            return Outcome(**json.loads(self._path(mutant).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def keep(self, mutant: Mutant, outcome: Outcome) -> None:
        if outcome.status in (CAUGHT, MISSED, NOT_REACHED):  # the rest may be bad luck
            with contextlib.suppress(UsageError):  # then it is only run again
                write_files({self._path(mutant): json.dumps(asdict(outcome))})

    def _path(self, mutant: Mutant) -> Path:
        files = sorted(mutant.files.items()), sorted(mutant.setup.items())
        key = digest(repr((self._conditions, files, mutant.witnesses)).encode())
        return self._folder / f"tests-{key}.json"
