"""The counts that answer the question, and the sentences that state them."""

from dataclasses import dataclass

import pandas as pd

from buglab.analysis.wording import count
from buglab.lab.results import Results, Row
from buglab.report.tables import table_of

# What the tests did, where it is neither a catch nor a miss.
APART = {"timeout": "timed out", "not reached": "not reached", "not judged": "not judged"}


@dataclass(frozen=True)
class Tally:
    """A mistake is a mutant that was run and is no control. A trial is one of its rows."""

    mistakes: int
    silent: int  # in at least one trial
    hidden: int  # in at least one trial silent, and looking normal or better
    trials: int
    verdicts: dict[str, int]  # of the trials
    hidden_trials: int
    controls: int
    controls_that_changed: list[str]
    controls_undecided: list[str]

    @property
    def headline(self) -> str:
        if not self.mistakes:
            return "No mistake was run."
        if self.mistakes == 1:
            return f"The one mistake was {'' if self.silent else 'not '}silent."
        were = "was" if self.silent == 1 else "were"
        return f"{self.silent:,} of {self.mistakes:,} mistakes {were} silent."

    @property
    def second_line(self) -> str:
        if self.silent == 1:
            return f"It {'looked' if self.hidden else 'did not look'} normal or better."
        return f"{self.hidden or 'None'} of those looked normal or better." if self.silent else ""

    @property
    def of_controls(self) -> str:
        if not self.controls:
            return ""
        changed = ", ".join(self.controls_that_changed) or "none"
        controls = count(self.controls, "control")
        opening = f"Of {controls} (valid edits, not counted), {changed}"
        if self.controls_undecided:
            hidden = ", ".join(self.controls_undecided)
            return f"{opening} showed a change; noise hides the answer for {hidden}."
        return f"{opening} changed the run."


def tally_of(results: Results) -> Tally:
    table = table_of(results)
    ran = table[table["verdict"] != "skipped"]
    controls, trials = ran[ran["group"] == "control"], ran[ran["group"] != "control"]
    silent = trials[trials["verdict"] == "silent"]
    hidden = silent[silent["looks"].isin(["normal", "better"])]
    changed = controls[controls["verdict"].isin(["silent", "warning", "crash"])]
    return Tally(
        mistakes=len(_mutants(trials)),
        silent=len(_mutants(silent)),
        hidden=len(_mutants(hidden)),
        trials=len(trials),
        verdicts={str(verdict): int(n) for verdict, n in trials["verdict"].value_counts().items()},
        hidden_trials=len(hidden),
        controls=len(_mutants(controls)),
        controls_that_changed=_mutants(changed),
        controls_undecided=_mutants(controls[controls["verdict"] == "inconclusive"]),
    )


def _mutants(table: pd.DataFrame) -> list[str]:
    return list(dict.fromkeys(table["mutant"]))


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

    @property
    def left_out(self) -> str:
        counts = [f"{len(self.rows[s])} {words}" for s, words in APART.items() if self.rows[s]]
        return f"Outside the score: {', '.join(counts)}." if counts else ""


def score_of(results: Results) -> Score | None:
    """None for a run without `--tests`."""
    score = Score(
        {
            status: [row for row in results.results if (row.tests_status or row.tests) == status]
            for status in ("caught", "missed", *APART)
        }
    )
    return score if results.tests_command or any(score.rows.values()) else None
