"""The list of events, their call stacks, and the wrapper through which observers see a call."""

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Container, Generator, Iterator
from dataclasses import dataclass
from threading import get_ident
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import torch
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from buglab.probe.imports import when_imported
from buglab.trace.events import Event
from buglab.trace.model import Trace
from buglab.trace.sites import Site, Stack
from buglab.trace.watch import BlindSpot

AnEvent = TypeVar("AnEvent", bound=Event)
Value = TypeVar("Value")

# `warnings` skips frames from a file with such a name, so `stacklevel` counts as if the wrapper
# were not there.
WRAPPER_FILE = "<buglab wrapper: importlib._bootstrap>"


class UserCode(Protocol):
    def run(self) -> object: ...

    def owns(self, filename: str) -> bool: ...

    def site(self, filename: str, line: int, column: int, function: str) -> Site: ...


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


class Stacks:
    """Makes stacks of the user's frames. It never reads `f_locals`, which keeps objects alive."""

    def __init__(self, code: UserCode, library_frames: Container[str] = ()) -> None:
        self._code, self._library_frames = code, library_frames
        self.files_seen: list[str] = []  # of every frame that was on a stack, the user's or not
        self.owns = functools.cache(code.owns)
        self._shows = functools.cache(self._first_seen)
        self._known: dict[tuple[int, ...], Stack] = {}
        self._sites: dict[tuple[int, int], Site] = {}
        self._codes: list[CodeType] = []  # kept alive, so that the ids in the keys stay unique
        self._entry = type(code).run.__code__  # no frame of the user's lies beyond it

    def of(self, start: FrameType | None = None) -> Stack:
        """Return the user's part of the stack, from the given frame or else the caller's."""
        shows, entry, key = self._shows, self._entry, []
        frame: FrameType | None
        frame = start = start or sys._getframe(1)
        while frame is not None and (code := frame.f_code) is not entry:
            if shows(code.co_filename):
                key.append(id(code))
                key.append(frame.f_lasti)
            frame = frame.f_back
        stack = self._known.get(tuple(key))
        if stack is None:
            frames = self._frames(start, shows)
            stack = tuple(self._site(frame.f_code, frame.f_lasti) for frame in reversed(frames))
            self._known[tuple(key)] = stack
        return stack

    current = of

    def of_traceback(self, entry: TracebackType | None) -> Stack:
        sites = []
        while entry is not None:
            code = entry.tb_frame.f_code
            if self._shows(code.co_filename):
                sites.append(self._site(code, entry.tb_lasti))
            entry = entry.tb_next
        return tuple(sites)

    def at_line(self, filename: str, line: int, column: int) -> Stack:
        """Make a stack of one statement that is not running."""
        return (self._code.site(filename, line, column, ""),)

    def user_frames(self, start: FrameType | None = None) -> list[FrameType]:
        """List the user's frames, outward from the given frame or else from the caller's."""
        return self._frames(start or sys._getframe(1), self.owns)

    def _first_seen(self, filename: str) -> bool:
        self.files_seen.append(filename)
        return self.owns(filename) or filename in self._library_frames

    def _frames(self, frame: FrameType | None, wanted: Callable[[str], bool]) -> list[FrameType]:
        frames = []
        while frame is not None and frame.f_code is not self._entry:
            if wanted(frame.f_code.co_filename):
                frames.append(frame)
            frame = frame.f_back
        return frames

    def _site(self, code: CodeType, instruction: int) -> Site:
        key = id(code), instruction
        if key not in self._sites:
            positions = itertools.islice(code.co_positions(), max(instruction, 0) // 2, None)
            line, _, column, _ = next(positions)
            self._codes.append(code)
            self._sites[key] = self._code.site(
                code.co_filename, line or code.co_firstlineno, column or 0, code.co_name
            )
        return self._sites[key]


@dataclass(slots=True)
class Muted:
    """Yielded by an observer: nothing inside this call is to be observed."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # to call with instead


MUTED = Muted()
_NO_INTEREST = Muted()
# An observer takes the arguments of the call, yields once to let it happen, and is sent its result.
# One that returns without yielding has no interest in the result.
Observation = Generator[Muted | None, Any, None]
Observer = Callable[..., Observation | None]


class Recorder:
    def __init__(self, stacks: Stacks, stop: Callable[[str], None]) -> None:
        self.stacks = stacks
        self.stop = stop  # ends the process, given the reason for a note
        self.trace = trace = Trace()  # the observers fill it in as the script runs
        self.events, self.notes, self.attempts = trace.events, trace.notes, trace.attempts
        self.faults = trace.probe_faults
        self.blind_spots: set[BlindSpot] = set()
        self.step = 0
        self.muted = False
        self.may_compile = False
        self.thread: int | None = get_ident()
        os.register_at_fork(after_in_child=self.switch_off)

    def switch_off(self) -> None:
        self.thread = None

    def emit(self, kind: type[AnEvent], **fields: Any) -> AnEvent:
        event = kind(self.step, self.stacks.current(), **fields)
        self.events.append(event)
        return event

    def position_of(self, recent: Event) -> int:
        return next(at for at in reversed(range(len(self.events))) if self.events[at] is recent)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 20:
            self.notes.append(text)

    def caller(self) -> FrameType:
        """From inside an observer, find the frame that made the observed call."""
        frame = sys._getframe(2)
        while frame.f_code.co_filename != WRAPPER_FILE and frame.f_back is not None:
            frame = frame.f_back
        while frame.f_code.co_filename == WRAPPER_FILE and frame.f_back is not None:
            frame = frame.f_back  # a function has a wrapper for each of its observers
        return frame

    def library_frames(self) -> list[FrameType]:
        """The frames between the observed call and the user's code, the innermost first."""
        frames = itertools.takewhile(
            lambda f: not self.stacks.owns(f.f_code.co_filename), outward(self.caller())
        )
        return [frame for frame in frames if frame.f_code.co_filename != WRAPPER_FILE]

    def called_by_user(self) -> bool:
        return self.stacks.owns(self.caller().f_code.co_filename)

    @contextlib.contextmanager
    def own_work(self, what: str) -> Iterator[None]:
        """Run the probe's own code unobserved, and turn its errors into notes."""
        was_muted, self.muted = self.muted, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception as error:
            self.fault(what, error)
        finally:
            self.muted = was_muted

    def patch(
        self, owner: Any, name: str, observer: Observer, unseen: str = ""
    ) -> Callable[[], None]:
        """Replace `owner.name` by an observed wrapper, and return a function that undoes that."""
        try:
            original = getattr(owner, name)
        except AttributeError as error:  # a private name, which this torch has dropped
            self.fault(name, error)
            return lambda: None
        was_inherited = name not in vars(owner)
        wrapper = self.wrap(original, observer, unseen)
        setattr(owner, name, wrapper)
        make_picklable(wrapper, owner, name)

        def undo() -> None:
            if vars(owner).get(name) is wrapper:
                delattr(owner, name) if was_inherited else setattr(owner, name, original)

        return undo

    def note_stacks(self, kind: type, *methods: str) -> "WeakMap[Stack]":
        """Keep, for each instance of a class, the stack that last called one of these methods."""
        stacks = WeakMap[Stack]()

        def called(instance: object, /, *args: Any, **kwargs: Any) -> None:
            stacks[instance] = self.stacks.current()

        for name in methods:
            self.patch(kind, name, called)
        return stacks

    def patch_on_import(self, module: str, path: str, observer: Observer) -> None:
        """Patch a `function` or a `Class.method` of a module, once the script imports that."""

        def patch() -> None:
            *owners, name = path.split(".")
            with self.own_work(path):
                self.patch(functools.reduce(getattr, owners, sys.modules[module]), name, observer)

        when_imported(module, patch)

    def wrap(
        self, original: Callable[..., Any], observer: Observer, unseen: str = ""
    ) -> Callable[..., Any]:
        """Wrap a function so that `observer` sees its calls. Other threads only note `unseen`."""
        in_dynamo = torch.compiler.is_dynamo_compiling
        in_transform = self._torch_query("_are_functorch_transforms_active")
        tracing = self._torch_query("_is_tracing")
        hidden = torch._C.DisableTorchFunction()  # from tensor subclasses, and from modes

        # The wrapper adds exactly one frame to the stack: see WRAPPER_FILE.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (self.muted and not unseen) or in_dynamo() or in_transform() or tracing():
                return original(*args, **kwargs)
            if get_ident() != self.thread or self.muted:
                if unseen and self.thread not in (None, get_ident()):
                    self.note(unseen)
                    self.blind_spots.add(BlindSpot.OTHER_THREAD)
                return original(*args, **kwargs)
            self.muted, request = True, None
            try:
                with hidden:
                    observation = observer(*args, **kwargs)
                    if observation is not None:
                        request = next(observation, _NO_INTEREST)
                if request is _NO_INTEREST:
                    observation = request = None
            except Exception as error:
                observation = None
                self.fault(original, error)
            finally:
                self.muted = request is not None
            if observation is None:
                return original(*args, **kwargs)
            if request is not None and request.arguments is not None:
                args, kwargs = request.arguments
            try:
                result = original(*args, **kwargs)
                self.muted = True
                try:
                    with hidden:
                        observation.send(result)
                except StopIteration:
                    pass
                except Exception as error:
                    self.fault(original, error)
                return result
            finally:
                observation.close()
                self.muted = False

        wrapper.__code__ = _in_wrapper_file(wrapper.__code__)
        if self.may_compile:  # so that a call after a graph break is observed
            torch._dynamo.eval_frame.skip_code(wrapper.__code__)
        functools.update_wrapper(wrapper, original)
        # TorchScript compiles the original in its place.
        setattr(wrapper, "__prepare_scriptable__", lambda: original)  # noqa: B010
        return wrapper

    def _torch_query(self, name: str) -> Callable[[], bool]:
        """Get one of torch's private predicates. If this torch lacks it, the answer is False."""
        try:
            query: Callable[[], bool] = getattr(torch._C, name)
        except AttributeError as error:
            self.fault(name, error)
            return lambda: False
        return query

    def fault(self, what: object, error: Exception) -> None:
        """Turn an error in the probe into a note, so that the script runs on."""
        name = what if isinstance(what, str) else getattr(what, "__name__", "a call")
        text = f"could not observe {name}: {type(error).__name__}: {str(error)[:200]}"
        if not self.faults:  # always keep the first, since a fault must prevent a pass
            self.notes.append(text)
        self.note(text)
        if text in self.notes and text not in self.faults:
            self.faults.append(text)


@functools.cache
def _in_wrapper_file(code: CodeType) -> CodeType:
    return code.replace(co_filename=WRAPPER_FILE)


def make_picklable(wrapper: Any, owner: Any, name: str) -> None:
    """Name the wrapper after its attribute, because pickle looks a function up by name."""
    if isinstance(owner, ModuleType):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    else:
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"


class _PlainRef(WeakIdRef):
    __call__ = weakref.ref.__call__  # torch's own would run the `__getattr__` of a script's object


class _WeakMap(WeakIdKeyDictionary, Generic[Value]):
    """Remembers things about the script's objects, by identity, without keeping them alive."""

    def __init__(self) -> None:
        super().__init__(ref_type=_PlainRef)


if TYPE_CHECKING:  # torch's class has no annotations
    WeakMap = dict[Any, Value]
else:
    WeakMap = _WeakMap


class Numbering:
    """Numbers objects in the order in which they are met."""

    def __init__(self) -> None:
        self._numbers = WeakMap[int]()
        self._count = 0

    def __contains__(self, item: object) -> bool:
        return item in self._numbers

    def __call__(self, item: object) -> int:
        number = self._numbers.get(item)
        if number is None:
            number = self._numbers[item] = self._count
            self._count += 1
        return number


def pause_during_capture(recorder: Recorder) -> None:
    """Stop observing while a CUDA graph is captured, when reading a tensor is an error."""
    graph: Any = torch.cuda.CUDAGraph
    begin, end = graph.capture_begin, graph.capture_end
    threads: list[int | None] = []

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> None:
        begin(*args, **kwargs)
        recorder.note("what a CUDA graph captures and replays is not observed")
        threads.append(recorder.thread)
        recorder.switch_off()

    @functools.wraps(end)
    def capture_end(*args: Any, **kwargs: Any) -> None:
        try:
            end(*args, **kwargs)
        finally:
            if threads:
                recorder.thread = threads.pop()

    graph.capture_begin, graph.capture_end = capture_begin, capture_end
