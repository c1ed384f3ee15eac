from array import array

from trace_builder import Loop

from buglab.trace.events import Batch, InputRows, LoaderPass, Read

_STANDARD = (0.0, 1.0, -3.0, 3.0)


def _feed(loop, rows, loader, /, moments=_STANDARD, **fields):
    loop.emit(LoaderPass, loader=loader, length=len(rows) // 8, **fields)
    for start in range(0, len(rows), 8):
        loop.emit(Batch, loader=loader)
        loop.forward(graph=not loader)
        digests = array("q", rows[start : start + 8]).tobytes()
        loop.emit(InputRows, rows=8, shape=(5,), digests=digests, moments=moments, continuous=True)
        if loader:
            loop.emit(Read, method="item")
        else:
            loop.backward()
            loop.step()
            loop.zero_grad()


def validation_in_training(faulty):
    """To score the whole training set is no validation."""
    loop = Loop()
    built_at = loop.here()  # blamed
    for _ in range(2):
        _feed(loop, range(128), 0, built_at=built_at)
        _feed(loop, range(96 if faulty else 0, 128), 1)
    return loop.run()


def validation_prepared_differently(faulty):
    """Beside an ordinary set, a shifted one tests robustness."""
    loop = Loop()
    built_at = loop.here()  # blamed
    for _ in range(2):
        _feed(loop, range(32), 0)
        _feed(loop, range(32, 48), 1, (120.0, 60.0, 0.0, 255.0), built_at=built_at)
        if not faulty:
            _feed(loop, range(48, 64), 2)
    return loop.run()


def evaluation_drops_rows(faulty):
    """A training loader may drop rows: they are other ones in each epoch."""
    loop = Loop()
    built_at = loop.here()  # blamed
    _feed(loop, range(32), 0, dropped=3, rows=35)
    _feed(loop, range(40, 56), 1, dropped=3 if faulty else 0, rows=19, built_at=built_at)
    return loop.run()
