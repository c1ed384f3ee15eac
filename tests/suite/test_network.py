"""The user's tests get the same network guard as a job."""

import pytest
from execution.remote import remote_host

from buglab.errors import CannotJudge

pytestmark = pytest.mark.slow

TRAINING = "import torch; torch.ones(1, requires_grad=True).sum().backward()\n"


@pytest.fixture
def remote():
    with remote_host() as server:
        yield server


def test_a_request_that_only_a_mutant_makes_is_refused_and_is_no_catch(project, remote):
    command = project.checking(f"""
        from urllib.request import urlopen
        from src.loop import total
        urlopen("{remote.url}/data", None if total() == 2 else b"")
    """)
    suite = project.suite(command)
    with pytest.raises(CannotJudge, match=r"in the tests, buglab refused a POST.*`reachable`"):
        suite.judge([project.mutant()])
    assert remote.changes == []


def test_a_program_is_refused_once_a_test_has_trained(project, remote, kernel_offers):
    if not kernel_offers:
        pytest.skip("this kernel cannot hold a connection")
    upload = f"bash -c 'echo PUT /a HTTP/1.0 >/dev/tcp/127.0.0.1/{remote.port}'"
    with pytest.raises(CannotJudge, match="a connection from bash"):
        project.suite(f"{project.checking(TRAINING)}; {upload}")
    assert remote.changes == []


def test_an_upload_carries_on_and_a_tests_own_server_is_no_host(project, remote):
    command = project.checking(f"""
        import http.server, os, threading, urllib.request
        import huggingface_hub
        from src.loop import total
        assert os.environ["WANDB_MODE"] == "disabled"
        hub = huggingface_hub.HfApi("{remote.url}")
        hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="me/tuned")
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urllib.request.urlopen(f"http://localhost:{{server.server_port}}", b"")
        assert total() == 2
    """)
    suite = project.suite(command)
    assert any("me/tuned were not sent" in note for note in suite.notes)
    assert [outcome.status for outcome in suite.judge([project.mutant()])] == ["caught"]
    assert remote.changes == []
