"""`orderings`: judge every order, and write the results and the page."""

from collections.abc import Sequence
from pathlib import Path

from buglab.commands import ShowProgress
from buglab.experiment.runs import open_runner
from buglab.lab.plan import Request
from buglab.orderings.results import Orderings
from buglab.orderings.study import judge_orders
from buglab.output_files import Output, locked_folder, require_replaceable, write_files


def orderings(
    request: Request,
    statements: Sequence[str],
    out: Path,
    progress: ShowProgress,
    *,
    jobs: int | None = None,
    ray: str | None = None,
) -> tuple[Orderings, Path]:
    """Returns the results, and the path of the page."""
    data, page = out / "orderings.json", out / "orderings.html"
    require_replaceable({data: Output.ORDERINGS, page: Output.PAGE})
    with open_runner(jobs, ray=ray) as runner, locked_folder(out):
        with progress("orders") as advance:
            results = judge_orders(request, runner, statements, advance)

        from buglab.report.orderings_page import render_orderings  # plotly is slow to import

        write_files({data: f"{results.as_json()}\n", page: render_orderings(results)})
    return results, page
