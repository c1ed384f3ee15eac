"""What a job may send, with the real clients against a server of the test's own on loopback."""

import sys
import textwrap

import pytest
from execution.jobs import SETUP
from execution.remote import make_certificate, remote_host

import buglab
from buglab.errors import CannotJudge, UsageError
from buglab.execution.job import Job
from buglab.execution.target import script_target
from buglab.experiment.runs import LiveRun

# Each prints the answer to a request with the method METHOD.
CLIENTS = {
    "urllib": """
        from urllib.request import Request, urlopen
        print(urlopen(Request(URL + "/data", method=METHOD)).read().decode())
    """,
    "requests": "import requests; print(requests.request(METHOD, URL + '/data').text)",
    "httpx": "import httpx; print(httpx.request(METHOD, URL + '/data').text)",
    "httpx, async": """
        import asyncio, httpx
        print(asyncio.run(httpx.AsyncClient().request(METHOD, URL + "/data")).text)
    """,
    "aiohttp": """
        import aiohttp, asyncio
        async def ask():
            async with aiohttp.request(METHOD, URL + "/data") as answer:
                print(await answer.text())
        asyncio.run(ask())
    """,
}
# A program that is not Python, and sends a request of the given method.
SHELL = """
def shell(method):
    import subprocess
    connect = "exec 3<>/dev/tcp/" + URL.removeprefix("http://").replace(":", "/")
    request = f"printf '{method} /data HTTP/1.0\\\\r\\\\n\\\\r\\\\n' >&3"
    subprocess.run(["bash", "-c", f"{connect} && {request} && tail -c 4 <&3"])
"""


@pytest.fixture
def remote():
    with remote_host() as server:
        yield server


@pytest.fixture
def run(trace_of, write_script, remote, tmp_path, monkeypatch):
    """Runs a script that knows the server as URL, and as its Hub and its S3."""
    for name in ("HF_HUB_OFFLINE", "HF_TOKEN", "AWS_PROFILE", "AWS_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)
    variables = {
        **dict.fromkeys(("HF_ENDPOINT", "AWS_ENDPOINT_URL"), remote.url),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "made-up"),
        **{"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"},
        **{"HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_PROGRESS_BARS": "1", "no_proxy": "*"},
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def run_script(*parts, reachable=(), url=remote.url, **options):
        write_script(f"[tool.buglab]\nreachable = {list(reachable)}", "pyproject.toml")
        source = "\n".join([SETUP, f"URL = {url!r}", SHELL, *map(textwrap.dedent, parts)])
        trace = trace_of(source, **options)
        assert trace.outcome.status == "finished", trace.outcome.traceback + trace.output
        return trace

    return run_script


@pytest.fixture
def watched(kernel_offers):
    if not kernel_offers:
        pytest.skip("this kernel cannot hold a connection")


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("encrypted", [False, True])
def test_a_client_may_download_but_not_post(run, client, encrypted, tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path / "server.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificate))
    with remote_host(certificate if encrypted else None) as server:
        got = run("step(); METHOD = 'GET'", CLIENTS[client], url=server.url)
        assert (got.output, got.notes) == ("rows\n", [])
        with pytest.raises(CannotJudge, match=rf"a POST request to \S+:{server.port}.*`reachable`"):
            run("METHOD = 'POST'", CLIENTS[client], url=server.url)
        assert server.changes == []


def test_a_refusal_stands_on_a_reused_connection_although_the_error_is_swallowed(run, remote):
    with pytest.raises(CannotJudge, match="a DELETE request") as refusal:
        run("""
            import requests
            session = requests.Session()
            session.get(URL + "/data")
            try:
                session.delete(URL + "/hooks/secret?token=secret")
            except Exception:
                pass
        """)
    assert remote.changes == [] and "secret" not in str(refusal.value)


@pytest.mark.parametrize("entry", ["127.0.0.1", "localhost", "localhost:{port}", "127.*"])
def test_a_reachable_host_is_really_sent_to(run, remote, entry):
    reachable = [entry.format(port=remote.port)]
    trace = run("step(); METHOD = 'PUT'; shell('POST')", CLIENTS["urllib"], reachable=reachable)
    assert (remote.changes, trace.notes) == (["POST /data", "PUT /data"], [])


def test_another_port_is_not_reachable(run, remote):
    with pytest.raises(CannotJudge, match="PUT"):
        run("METHOD = 'PUT'", CLIENTS["urllib"], reachable=["localhost:1"])


def test_a_url_is_not_a_host(run):
    with pytest.raises(UsageError, match=r"reachable takes a host.*'https://localhost/'"):
        run(reachable=["https://localhost/"])


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn", "subprocess"])
@pytest.mark.parametrize("level", ["overlay", "python"])
def test_every_python_of_the_job_is_guarded(run, remote, start, level, monkeypatch):
    monkeypatch.setenv("BUGLAB_ISOLATION", level)
    post = f"import urllib.request as u; u.urlopen('{remote.url}', b'')"
    with pytest.raises(CannotJudge, match="a POST request"):
        run(f"""
            import multiprocessing, subprocess
            if {start == "subprocess"}:  # another installation, where there is one
                subprocess.run([{sys._base_executable!r}, "-c", {post!r}])
            else:
                del sys.modules["__main__"].__file__  # or a spawned child would import torch
                context = multiprocessing.get_context({start!r})
                child = context.Process(target=exec, args=({post!r},))
                child.start()
                child.join()
        """)
    assert remote.changes == []


@pytest.mark.parametrize("training", ["step()", "optimizer.step()", "model.bias.sum().backward()"])
def test_a_program_cannot_reach_a_new_host_once_training_has_begun(
    isolation, run, remote, training
):
    with pytest.raises(CannotJudge, match=rf"from bash to 127.0.0.1:{remote.port}.*`reachable`"):
        run("METHOD = 'GET'", CLIENTS["urllib"], training, "shell('PUT')")
    assert remote.changes == []


def test_a_program_keeps_a_host_that_it_used_before_training_and_a_note_says_so(watched, run):
    trace = run("shell('GET'); step(); shell('GET')")
    [note] = trace.notes
    assert trace.output == "rowsrows" and "bash connected to 127.0.0.1" in note


def test_a_variant_that_crashes_before_training_cannot_upload(
    watched, run, runner, remote, write_script
):
    def crashing_variant_of(body):
        source = f"{SETUP}URL = {remote.url!r}{SHELL}{body}"
        job = Job(script_target(write_script(source)), max_steps=2)
        crashing = source.replace("loss.backward()", "1 / 0").encode()
        return LiveRun(job, runner).variant({"train.py": crashing}).run.trace

    assert crashing_variant_of("shell('GET'); step()").output.startswith("rows")
    with pytest.raises(CannotJudge, match=r"from bash.*only a variant"):
        crashing_variant_of("try:\n    while True: step()\nfinally:\n    shell('PUT')")
    assert remote.changes == []


def test_python_is_judged_by_host_where_it_speaks_no_http(run, remote):
    send = (
        f"import socket; socket.create_connection(('127.0.0.1', {remote.port})).sendall(b'SET a')"
    )
    assert "Python connected to" in run(send, "step()", send).notes[0]
    with pytest.raises(CannotJudge, match="a connection from Python"):
        run("step()", send)


def test_the_jobs_own_servers_are_no_hosts(isolation, run):
    trace = run("""
        import http.server, threading
        from urllib.request import urlopen
        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\nmine")
        server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        URL = f"http://127.0.0.1:{server.server_port}"
        step()
        shell("POST")
        print(urlopen(URL, b"").read().decode())
    """)
    assert (trace.output, trace.notes) == ("minemine\n", [])


def test_the_result_says_when_only_python_was_guarded(run, monkeypatch):
    monkeypatch.setenv("BUGLAB_ISOLATION", "python")
    assert any("may have changed other hosts" in note for note in run().notes)


def test_the_hub_serves_downloads_and_gets_no_commit(run, remote):
    remote.files["/me/base/resolve/main/weights"] = b"pretrained"
    trace = run("""
        import huggingface_hub as hub
        step()
        print(open(hub.hf_hub_download("me/base", "weights")).read())
        assert hub.get_paths_info("me/base", "missing") == []
        os.mkdir("out")
        torch.save(model.state_dict(), "out/best.pt")
        print(hub.create_repo("me/tuned").repo_id)
        hub.create_branch("me/tuned", branch="next")
        hub.upload_file(path_or_fileobj="out/best.pt", path_in_repo="best.pt", repo_id="me/tuned")
        done = hub.HfApi().upload_folder(repo_id="me/tuned", folder_path="out", run_as_future=True)
        assert done.result().commit_url.startswith(URL + "/me/tuned/commit/")
        hub.delete_file("old.pt", "me/tuned")
    """)
    assert trace.output.endswith("pretrained\nme/tuned\n") and remote.changes == []
    assert trace.notes == [
        f"uploads and other changes to {remote.url}/me/tuned were not sent; to send them, add the "
        "host to `reachable`"
    ]


@pytest.mark.parametrize("repo", ["me/old", "me/new"])
def test_reading_back_from_the_hub_is_refused_rather_than_stale_or_a_crash(run, remote, repo):
    remote.files["/me/old/resolve/main/best.pt"] = b"from last week"
    with pytest.raises(CannotJudge, match=f"to change {repo} on 127.0.0.1.*then reads it"):
        run(f"""
            import huggingface_hub as hub
            hub.create_repo({repo!r}, exist_ok=True)
            hub.upload_file(path_or_fileobj=b"new", path_in_repo="best.pt", repo_id={repo!r})
            hub.hf_hub_download("me/old", "best.pt")
            hub.list_repo_files("me/new")
        """)


def test_a_repository_that_the_job_created_is_empty_and_takes_a_dataset(run, remote):
    trace = run("""
        import datasets, huggingface_hub as hub
        hub.create_repo("me/new")
        assert hub.repo_exists("me/new") and hub.list_repo_files("me/new") == []
        try:
            hub.hf_hub_download("me/new", "last.pt")
        except hub.errors.EntryNotFoundError:
            step()
        for name in ("a.csv", "b.csv"):
            hub.HfFileSystem().write_text(f"hf://me/new/{name}", "1")
        datasets.Dataset.from_dict({"loss": [1]}).push_to_hub("me/scores")
    """)
    assert trace.steps == 1 and remote.changes == []
    assert sum("were not sent" in note for note in trace.notes) == 2


@pytest.mark.parametrize("read", ["read_text(path)", "get_file(path, 'copy')"])
def test_reading_back_an_hf_path_is_refused(run, remote, read):
    remote.files["/api/models/me/old"] = b'{"id": "me/old"}'
    with pytest.raises(CannotJudge, match=r"to change me/old on 127.0.0.1.*then reads it"):
        run(f"""
            import huggingface_hub as hub
            files, path = hub.HfFileSystem(), "hf://me/old/scores.csv"
            files.write_text(path, "1")
            files.{read}
        """)
    assert remote.changes == []


@pytest.mark.slow
def test_a_trainer_that_pushes_at_every_save_carries_on(run, remote):
    trace = run("""
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        config = GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(9, (8, 4))]
        options = TrainingArguments(
            "out", max_steps=2, save_steps=1, push_to_hub=True, hub_model_id="me/tuned"
        )
        trainer = Trainer(GPT2LMHeadModel(config), options, train_dataset=rows)
        trainer.train()
        trainer.push_to_hub()
        trainer.model.push_to_hub("me/other")
    """)
    assert trace.steps == 2 and remote.changes == []
    assert sum("were not sent" in note for note in trace.notes) == 2


def test_boto3_reads_back_what_it_seemed_to_upload(isolation, run, remote):
    remote.files |= {"/runs/best.pt": b"real", "/runs/old.pt": b"old", "/runs/rows": b"rows"}
    trace = run("""
        import boto3, io
        from boto3.s3.transfer import TransferConfig
        s3 = boto3.client("s3")
        read = lambda key: s3.get_object(Bucket="runs", Key=key)["Body"].read()
        assert read("best.pt") == b"real"
        step()
        s3.put_object(Bucket="runs", Key="best.pt", Body=b"mutant")
        s3.copy_object(Bucket="runs", Key="copy", CopySource="runs/rows")
        assert (read("best.pt"), read("copy")) == (b"mutant", b"rows")
        large, in_parts = os.urandom(11 * 2**20), TransferConfig(2**20, multipart_chunksize=2**22)
        s3.upload_fileobj(io.BytesIO(large), "runs", "large", Config=in_parts)
        s3.download_file("runs", "large", "large", Config=in_parts)
        assert open("large", "rb").read() == large
        s3.upload_file("train.py", "runs", "code/train.py")
        assert read("code/train.py") == open("train.py", "rb").read()
        boto3.resource("s3").Object("runs", "old.pt").delete()
        try:
            read("old.pt")
        except s3.exceptions.NoSuchKey:
            print(*(row["Key"] for row in s3.list_objects_v2(Bucket="runs")["Contents"]))
    """)
    assert trace.output == "best.pt code/train.py copy large rows\n" and remote.changes == []
    assert ["s3://runs were not sent" in note for note in trace.notes] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keep",
    [
        "import boto3; boto3.client('s3').put_object(Bucket='runs', Key='out.csv', Body=rows)",
        "import huggingface_hub as hub\n"
        "hub.upload_file(path_or_fileobj=rows, path_in_repo='out.csv', repo_id='me/tuned')",
        "open('/dev/shm/buglab-test.csv', 'wb').write(rows)",
    ],
)
def test_diff_compares_what_is_kept_elsewhere(
    run, remote, runner, run_commands_on, write_script, keep
):
    run_commands_on(runner)
    source = SETUP + "step()\nrows = b'%f' % (model.bias.item() * {sign})\n" + keep
    old, new = (write_script(source.format(sign=sign), f"{sign}.py") for sign in (1, -1))
    assert buglab.diff(old, old).same and not buglab.diff(old, new).same
    assert remote.changes == []


def test_boto3_really_uploads_to_a_reachable_host(run, remote):
    put = "import boto3; boto3.client('s3').put_object(Bucket='runs', Key='a', Body=b'')"
    assert run(put, reachable=["localhost"]).notes == [] and remote.changes == ["PUT /runs/a"]


def test_boto3_does_not_upload_through_its_native_client(run, remote):
    trace = run("""
        import boto3
        from boto3.s3.transfer import TransferConfig
        native = TransferConfig(preferred_transfer_client="crt")
        boto3.client("s3").upload_file("train.py", "runs", "code", Config=native)
    """)
    assert "s3://runs were not sent" in trace.notes[0] and remote.changes == []


def test_any_client_may_ask_aws_for_the_credentials_of_a_role(run, remote):
    """s3fs does, through aiobotocore. The header names the host, as it does for a proxy."""
    run("""
        from urllib.request import Request, urlopen
        urlopen(Request(URL, b"", {"Host": "sts.eu-west-1.amazonaws.com:443"}))
    """)
    assert remote.changes == ["POST /"]


def test_a_change_to_another_aws_service_is_refused(run, remote):
    table = "import boto3; table = boto3.client('dynamodb'); key = {'id': {'S': 'a'}}"
    run(table, "table.get_item(TableName='runs', Key=key)")
    with pytest.raises(CannotJudge, match="a POST request"):
        run(table, "table.put_item(TableName='runs', Item=key)")
    assert len(remote.changes) == 1  # the read, which this server cannot tell from a change


def test_fsspec_reads_back_what_it_seemed_to_upload(isolation, run, remote):
    remote.files |= {"/runs/a/best.pt": b"real", "/runs/a/old.pt": b"old", "/runs/a/log": b"1\n"}
    trace = run("""
        import fsspec, pandas
        s3 = fsspec.filesystem("s3", client_kwargs={"endpoint_url": URL})
        assert s3.cat("runs/a/best.pt") == b"real"
        step()
        with s3.transaction, s3.open("s3://runs/a/best.pt", "wb") as file:
            torch.save(7, file)
        with s3.open("runs/a/log", "a") as file:
            file.write("2\\n")
        s3.makedirs("runs/b", exist_ok=True)
        s3.put("train.py", "runs/b/train.py")
        s3.mv("runs/a/old.pt", "runs/a/older.pt")
        assert torch.load(s3.open("runs/a/best.pt")) == 7 and s3.cat("runs/a/log") == b"1\\n2\\n"
        assert s3.cat_ranges(["runs/a/log"], [2], [3]) == [b"2"] and s3.sizes(["runs/a/log"]) == [4]
        assert s3.modified("runs/b/train.py").year > 1970
        assert s3.isdir("runs/b") and not s3.exists("runs/a/old.pt")
        assert s3.glob("runs/a/*.pt") == ["runs/a/best.pt", "runs/a/older.pt"]
        s3.rm("runs/a", recursive=True)
        assert not s3.exists("runs/a/log")
        pandas.DataFrame({"loss": [1]}).to_csv("s3://runs/scores.csv")
        with fsspec.open(URL + "/data", block_size=0) as download:
            print(pandas.read_csv("s3://runs/scores.csv").loss[0], download.read())
        with fsspec.open("local.txt", "w") as file:
            file.write("local")
        assert open("local.txt").read() == "local"
    """)
    assert trace.output.endswith("1 b'rows'\n") and remote.changes == []
    assert ["s3://runs were not sent" in note for note in trace.notes] == [True]


def test_trackers_are_switched_off_whatever_the_job_inherits(run, write_script, monkeypatch):
    for name in ("MLFLOW_RUN_ID", "MLFLOW_REGISTRY_URI", "TRACKIO_SPACE_ID", "SWANLAB_MODE"):
        monkeypatch.setenv(name, "real")
    write_script("def init(mode=None):\n    print(mode)", "wandb.py")
    trace = run("import wandb; wandb.init(mode='online'); print('real' in os.environ.values())")
    assert trace.output == "disabled\nFalse\n"
