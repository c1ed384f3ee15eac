"""The lab closes the loop: it plants each core mistake, and `check --fix` takes it out again."""

import pytest

from buglab.lab.laboratory import run_lab
from buglab.lab.plan import Request
from buglab.lab.results import Mended
from buglab.mutation.catalogue import CATALOGUE
from buglab.mutation.mutant import Group

pytestmark = pytest.mark.slow

CORE = tuple(name for name, entry in CATALOGUE.items() if entry.group is Group.CORE)


@pytest.mark.parametrize(("loop", "precision"), [("amp", "fp16"), ("onecycle", "fp32")])
def test_every_core_mutant_that_check_finds_is_mended_to_the_reference(runner, loop, precision):
    request = Request(loops=(loop,), devices=("cpu",), precisions=(precision,), only=CORE, seeds=1)
    found = {row.mutant: row.mended for row in run_lab(request, runner).results if row.rules}
    assert len(found) >= 10
    assert found == dict.fromkeys(found, Mended.AS_REFERENCE)
