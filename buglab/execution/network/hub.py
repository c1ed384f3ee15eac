"""Lets huggingface_hub's commits and new repositories succeed without sending anything."""

from __future__ import annotations

import inspect
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..status import Topic
from .patching import wrap
from .policy import Policy
from .uploads import HUB, Uploads

# Everything else that uploads, such as `upload_file` and `push_to_hub`, ends in one of these.
_COMMITTING = ("create_commit", "upload_folder", "upload_large_folder")
_RETURNING_NOTHING = (
    *("preupload_lfs_files", "create_branch", "delete_branch", "create_tag", "delete_tag"),
    *("update_repo_settings", "super_squash_history", "delete_repo"),
)
_MODEL_CARD = "README.md"  # read before each push, only to be pushed again
_COMMIT = "0" * 40


def skip_hub_changes(hf_api: Any, uploads: Uploads) -> None:
    policy = uploads.policy

    def change(original: Callable[..., Any], api: Any, *args: Any, **options: Any) -> Any:
        if policy.may_change_url(api.endpoint):
            return original(api, *args, **options)
        given = inspect.signature(original).bind(api, *args, **options).arguments
        repo, kind = given["repo_id"], given.get("repo_type") or "model"
        policy.note_upload(f"{api.endpoint}/{repo}")
        answer = None
        if original.__name__ == "create_repo":
            # The Hub would put the user's name first.
            answer = hf_api.RepoUrl(_url(api, kind, repo), endpoint=api.endpoint)
            policy.status.add(Topic.REPO_CREATED, answer.repo_id)
        elif original.__name__ in _COMMITTING:
            given["operations"] = list(given.get("operations", ()))
            for path in _paths_in(given):
                policy.status.add(Topic.COMMITTED, f"{kind}/{repo}/{path}")
            _keep(given["operations"], f"{HUB}{kind}/{repo}", uploads)
            answer = _commit_info(hf_api, api, _url(api, kind, repo), given)
        elif original.__name__ == "preupload_lfs_files":
            given["additions"] = list(given["additions"])
            _keep(given["additions"], f"{HUB}{kind}/{repo}", uploads)
            for addition in given["additions"]:  # `datasets` deletes its files before it commits
                addition._is_uploaded = True
        if not given.get("run_as_future"):
            return answer
        done: Future[Any] = Future()
        done.set_result(answer)
        return done

    for name in ("create_repo", *_COMMITTING, *_RETURNING_NOTHING):
        if hasattr(hf_api.HfApi, name):
            wrap(hf_api.HfApi, name, change)
            setattr(hf_api, name, getattr(hf_api.api, name))


def _keep(operations: list[Any], repo_url: str, uploads: Uploads) -> None:
    for operation in operations:
        if hasattr(operation, "as_file") and not getattr(operation, "_is_uploaded", False):
            with operation.as_file() as file:
                uploads.write(f"{repo_url}/{operation.path_in_repo}", file)


def refuse_stale_downloads(file_download: Any, policy: Policy) -> None:
    def download(original: Callable[..., Any], repo_id: str, filename: str, **options: Any) -> Any:
        path = "/".join(filter(None, (options.get("subfolder"), filename)))
        _refuse_if_stale(policy, options.get("repo_type"), repo_id, path, options.get("endpoint"))
        return original(repo_id, filename, **options)

    wrap(file_download, "hf_hub_download", download)


def refuse_stale_files(hf_file_system: Any, policy: Policy) -> None:
    """Do the same for hf:// paths, whose reads do not go through `hf_hub_download`."""

    def check(system: Any, path: str, revision: str | None) -> None:
        if policy.status.has(Topic.COMMITTED):
            file = system.resolve_path(path, revision)
            if hasattr(file, "repo_id"):  # or it is in a bucket
                where = file.repo_type, file.repo_id, file.path_in_repo
                _refuse_if_stale(policy, *where, system.endpoint)

    def open_file(
        original: Callable[..., Any], system: Any, path: str, mode: str = "rb", **options: Any
    ) -> Any:
        if "r" in mode:
            check(system, path, options.get("revision"))
        return original(system, path, mode, **options)

    def get_file(
        original: Callable[..., Any], system: Any, rpath: str, *args: Any, **options: Any
    ) -> Any:
        check(system, rpath, options.get("revision"))
        return original(system, rpath, *args, **options)

    wrap(hf_file_system.HfFileSystem, "_open", open_file)
    wrap(hf_file_system.HfFileSystem, "get_file", get_file)


def answer_for_new_repositories(http: Any, policy: Policy) -> None:
    """Answer queries about a repository that the job believes it created, which starts empty."""
    from huggingface_hub import errors

    def check(original: Callable[..., Any], response: Any, *args: Any, **options: Any) -> None:
        try:
            original(response, *args, **options)
        except errors.RepositoryNotFoundError:
            url = str(response.url).partition("?")[0]
            created, committed = map(policy.status.values, (Topic.REPO_CREATED, Topic.COMMITTED))
            repo = next((r for r in created if f"/{r}/" in f"{url}/"), None)
            if repo is None:
                raise
            asked = url.partition(f"/{repo}")[2]
            paths = (name.partition(f"/{repo}/")[2] for name in committed)
            files = [{"rfilename": path} for path in dict.fromkeys(paths) if path]
            is_entry = asked.startswith(("/tree/", "/resolve/"))
            if re.fullmatch(r"(/revision/.+)?", asked):
                facts = {"id": repo, "sha": _COMMIT, "siblings": files}
                response._content = json.dumps(facts).encode()
            elif not files and re.fullmatch(r"/(tree|paths-info)/[^/]+/?", asked):
                response._content = b"[]"
            elif asked.endswith(f"/{_MODEL_CARD}") or (is_entry and not files):
                response.headers["X-Error-Code"] = "EntryNotFound"
                original(response, *args, **options)
            else:
                raise _refuse_reading(policy, repo, "/".join(url.split("/")[:3])) from None

    wrap(http, "hf_raise_for_status", check)


def _refuse_if_stale(
    policy: Policy, kind: str | None, repo: str, path: str, endpoint: str | None
) -> None:
    """Refuse to read a file that the job has committed, since the Hub has the old version."""
    committed = policy.status.values(Topic.COMMITTED)
    if path != _MODEL_CARD and f"{kind or 'model'}/{repo}/{path}" in committed:
        raise _refuse_reading(policy, repo, endpoint)


def _refuse_reading(policy: Policy, repo: str, endpoint: str | None) -> PermissionError:
    from huggingface_hub import constants

    host = (endpoint or constants.ENDPOINT).partition("://")[2]
    return policy.refuse(f"to change {repo} on {host}, and the script then reads it from there")


def _url(api: Any, kind: str, repo: str) -> str:
    owned = repo if "/" in repo else f"user/{repo}"
    return f"{api.endpoint}/{owned}" if kind == "model" else f"{api.endpoint}/{kind}s/{owned}"


def _paths_in(given: dict[str, Any]) -> list[str]:
    if "folder_path" not in given:
        return [operation.path_in_repo for operation in given["operations"]]
    folder, prefix = os.path.expanduser(given["folder_path"]), given.get("path_in_repo") or ""
    files = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return [os.path.normpath(os.path.join(prefix, os.path.relpath(f, folder))) for f in files]


def _commit_info(hf_api: Any, api: Any, url: str, given: dict[str, Any]) -> Any:
    facts = {
        "commit_url": f"{url}/commit/{_COMMIT}",
        "commit_message": given.get("commit_message") or "",
        "commit_description": given.get("commit_description") or "",
        "oid": _COMMIT,
    }
    if "_endpoint" in hf_api.CommitInfo.__dataclass_fields__:
        facts["_endpoint"] = api.endpoint
    return hf_api.CommitInfo(**facts)
