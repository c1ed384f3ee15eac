"""The share of mutants that the user's tests caught, and the least that passes."""

import re
from dataclasses import dataclass
from fractions import Fraction

from buglab.analysis.wording import count
from buglab.errors import CannotJudge, UsageError
from buglab.lab.results import Results, Row

CAUGHT, MISSED = "caught", "missed"
TIMEOUT, NOT_REACHED, NOT_JUDGED = "timeout", "not reached", "not judged"
# What the tests did, where it is neither a catch nor a miss.
APART = {TIMEOUT: "timed out", NOT_REACHED: "not reached", NOT_JUDGED: "not judged"}


@dataclass(frozen=True)
class Score:
    rows: dict[str, list[Row]]  # by status

    @property
    def sentence(self) -> str:
        caught = len(self.rows["caught"])
        scored = caught + len(self.rows["missed"])
        if not scored:
            return "No mutant was caught or missed, so the tests have no score."
        # Rounded down, so that only a full score reads 100%.
        percent = 100 * caught // scored
        return f"The tests caught {caught:,} of {count(scored, 'mutant')} ({percent}%)."

    def meets(self, least: Fraction) -> bool:
        """Raises CannotJudge where no mutant was caught or missed."""
        caught, missed = len(self.rows["caught"]), len(self.rows["missed"])
        if not caught + missed:
            why = "no mutant changed anything"
            if self.apart:
                why = f"no mutant was caught or missed ({self.apart})"
            raise CannotJudge(f"the tests have no score: {why}")
        return Fraction(caught, caught + missed) >= least

    @property
    def apart(self) -> str:
        return ", ".join(
            f"{len(self.rows[s])} {words}" for s, words in APART.items() if self.rows[s]
        )

    @property
    def left_out(self) -> str:
        return f"Outside the score: {self.apart}." if self.apart else ""


def score_of(results: Results) -> Score | None:
    """None for a run without `--tests`."""
    score = Score(
        {
            status: [row for row in results.counted if (row.tests_status or row.tests) == status]
            for status in ("caught", "missed", *APART)
        }
    )
    return score if results.tests_command or any(score.rows.values()) else None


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
