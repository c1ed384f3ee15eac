"""The share of mutants that the user's tests caught, and the least that passes."""

import re
from dataclasses import dataclass
from fractions import Fraction

from buglab.analysis.wording import count
from buglab.errors import CannotJudge, UsageError
from buglab.lab.results import Results, Row

CAUGHT, MISSED = "caught", "missed"
TIMEOUT, NOT_REACHED, NOT_JUDGED = "timeout", "not reached", "not judged"
# The statuses that leave unknown what the tests would do, and their words in a sentence.
APART = {TIMEOUT: "timed out", NOT_JUDGED: "not judged"}


@dataclass(frozen=True)
class Score:
    """A mutant that the tests never reach counts against them, since it would get past them."""

    rows: dict[str, list[Row]]  # by status

    @property
    def share(self) -> Fraction | None:
        """None if the tests reached no mutant at all, which is a fault of the set-up."""
        if not self.rows[CAUGHT] and not self.rows[MISSED]:
            return None
        return Fraction(len(self.rows[CAUGHT]), self._scored)

    @property
    def _scored(self) -> int:
        return sum(len(self.rows[status]) for status in (CAUGHT, MISSED, NOT_REACHED))

    @property
    def sentence(self) -> str:
        if self.share is None:
            return "No mutant was caught or missed, so the tests have no score."
        caught, unreached = len(self.rows[CAUGHT]), len(self.rows[NOT_REACHED])
        percent = int(100 * self.share)  # rounded down, so that only a full score reads 100%
        text = f"The tests caught {caught:,} of {count(self._scored, 'mutant')} ({percent}%)"
        return f"{text}, and never reached {unreached:,}." if unreached else f"{text}."

    def meets(self, least: Fraction) -> bool:
        """Raises `CannotJudge` if no mutant was caught or missed."""
        if self.share is None:
            others = self._counts({NOT_REACHED: NOT_REACHED, **APART})
            why = (
                f"no mutant was caught or missed ({others})"
                if others
                else "no mutant changed anything"
            )
            raise CannotJudge(f"the tests have no score: {why}")
        return self.share >= least

    @property
    def apart(self) -> str:
        return self._counts(APART)

    @property
    def left_out(self) -> str:
        return f"Outside the score: {self.apart}." if self.apart else ""

    def _counts(self, words: dict[str, str]) -> str:
        return ", ".join(f"{len(self.rows[s])} {words[s]}" for s in words if self.rows[s])


def score_of(results: Results) -> Score | None:
    """None for a run without `--tests`."""
    rows = {
        status: [row for row in results.counted if (row.tests_status or row.tests) == status]
        for status in (CAUGHT, MISSED, NOT_REACHED, *APART)
    }
    return Score(rows) if results.tests_command or any(rows.values()) else None


def least_score(text: str | None) -> Fraction:
    """Parse `--min-score`."""
    if text is None:
        return Fraction(1)
    if number := re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(%?)", text.strip()):
        value = Fraction(number[1])
        # No share is a whole number above 1, but 1.5 may be a slip for either.
        is_percentage = number[2] or (value > 1 and value.denominator == 1)
        if (share := value / 100 if is_percentage else value) <= 1:
            return share
    raise UsageError(
        f"--min-score must be a share from 0 to 1, as in 0.8, or a percentage from 0% to 100%, "
        f"as in 80%, not {text!r}"
    )
