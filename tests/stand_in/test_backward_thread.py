import pytest

from buglab.trace.events import Printed, Warned

pytestmark = pytest.mark.slow


def test_what_a_hook_prints_and_warns_on_the_devices_thread_is_recorded(trace_of):
    trace = trace_of("""
        import threading, torch, warnings
        def hook(gradient):
            print("main" if threading.current_thread() is threading.main_thread() else "other")
            warnings.warn("from the hook")
        x = torch.ones(3, device="standin", requires_grad=True)
        x.register_hook(hook)
        x.sum().backward()
    """)
    assert [line.text for line in trace.of(Printed)] == ["other"]
    assert [warning.message for warning in trace.of(Warned)] == ["from the hook"]
