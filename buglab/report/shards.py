"""Which shards belong to one run, and which of that run's are missing."""

from collections import defaultdict
from collections.abc import Sequence

from buglab.errors import UsageError
from buglab.lab.claims.cases import listed
from buglab.lab.results import Results, Shard


def pooled(shards: Sequence[Shard]) -> list[Shard]:
    """Each once. Other source deals other mutants to a shard, so such parts make no whole."""
    for parts in _by_run(shards).values():
        seen: dict[str, Shard] = {}
        for shard in parts:
            for name, digest in shard.sources.items():
                if (other := seen.setdefault(name, shard)).sources[name] != digest:
                    raise UsageError(
                        f"shards {other.index}/{other.total} and {shard.index}/{shard.total} ran "
                        f"different versions of {name}; run them again on the same source"
                    )
    unique = {(shard.command, shard.total, shard.index): shard for shard in shards}
    return [unique[key] for key in sorted(unique)]


def missing_shards(results: Results) -> str:
    """A sentence for each run that lacks some, or nothing where every shard is there."""
    runs, sentences = _by_run(results.shards), []
    for (command, total), parts in runs.items():
        present = {shard.index for shard in parts}
        if missing := [f"{index}/{total}" for index in range(1, total + 1) if index not in present]:
            noun, verb = ("Shards", "are") if missing[1:] else ("Shard", "is")
            of_run = f' of "{command}"' if len(runs) > 1 else ""
            sentences.append(f"{noun} {listed(missing)}{of_run} {verb} missing.")
    return " ".join([*sentences, "These results are incomplete."]) if sentences else ""


def _by_run(shards: Sequence[Shard]) -> dict[tuple[str, int], list[Shard]]:
    runs = defaultdict(list)
    for shard in shards:
        runs[shard.command, shard.total].append(shard)
    return runs
