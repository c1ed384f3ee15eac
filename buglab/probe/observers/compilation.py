"""Whether the script uses `torch.compile`."""

from types import FrameType
from typing import Any

import torch

from buglab.probe.recorder import Recorder


class CompileObserver:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.asked = False
        recorder.patch(torch, "compile", self._compiled)

    def _compiled(self, *args: Any, disable: bool = False, **kwargs: Any) -> None:
        """A library that decorates its functions as it is imported may never call them."""
        frame: FrameType | None = self._recorder.caller()
        while frame is not None and not self._recorder.stacks.owns(frame.f_code.co_filename):
            if frame.f_code.co_name == "<module>":
                return
            frame = frame.f_back
        self.asked |= not disable
