import pytest

from buglab.lab.results import Results, Row
from buglab.report.wording import Tally


@pytest.mark.parametrize(
    ("verdict", "ending"),
    [
        ("equivalent", "none changed the run."),
        ("silent", "a-control changed the run."),
        ("inconclusive", "noise hides the answer for a-control."),
    ],
)
def test_a_control_is_called_harmless_only_where_that_was_shown(verdict, ending):
    row = Row("loop", "a-control", "cpu", "fp32", verdict, entry="a-control", group="control")
    assert Tally(Results(results=[row])).of_controls.endswith(ending)
