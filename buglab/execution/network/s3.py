"""Sends boto3's changes to S3 into the job's `Uploads`, where its later reads find them."""

from __future__ import annotations

import contextvars
import io
import os
import shutil
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from .patching import wrap
from .policy import only_reads
from .uploads import Uploads

# AWS names each operation by a verb, and sends many of those that only read as a POST.
_READING = ("Get", "BatchGet", "Head", "List", "Describe", "Query", "Scan", "Select", "AssumeRole")
_SESSIONS = ("CreateSession", "CreateToken")
_TAG = '"0"'
_is_intercepted = contextvars.ContextVar("is_intercepted", default=False)


class _Intercepted(BaseException):
    """Not an `Exception`, or botocore would try again."""


def keep_s3_private(client_module: Any, uploads: Uploads) -> None:
    """Intercept each call just before it is sent, so that a test's own mocks still see it."""
    from botocore.endpoint import Endpoint

    def send(original: Callable[..., Any], endpoint: Any, request: Any) -> Any:
        if _is_intercepted.get() and not uploads.policy.may_change_url(request.url):
            raise _Intercepted
        return original(endpoint, request)

    def call(original: Callable[..., Any], client: Any, operation: str, given: Any) -> Any:
        is_s3 = client.meta.service_model.service_name == "s3"
        reads = operation.startswith(_READING) or operation in _SESSIONS
        reads_back = operation in ("GetObject", "HeadObject") and uploads.is_changed(_url(given))
        context = contextvars.copy_context()
        context.run(only_reads.set, reads)
        context.run(_is_intercepted.set, is_s3 and (reads_back or not reads))
        try:
            response = context.run(original, client, operation, given)
        except _Intercepted:
            bucket = _Bucket(client, uploads)
            response = (bucket.read if reads else bucket.change)(operation, given)
            status = 204 if operation == "DeleteObject" else 200
            return {**response, "ResponseMetadata": {"HTTPStatusCode": status, "HTTPHeaders": {}}}
        if is_s3 and operation in ("ListObjects", "ListObjectsV2"):
            _Bucket(client, uploads).amend_listing(given, response)
        return response

    wrap(Endpoint, "_send", send)
    wrap(client_module.BaseClient, "_make_api_call", call)


def transfer_in_python(transfer: Any) -> None:
    """On AWS's GPU machines boto3 picks a native client, whose uploads look like downloads."""
    transfer._should_use_crt = lambda config: False


class _Bucket:
    def __init__(self, client: Any, uploads: Uploads) -> None:
        self._client, self._uploads = client, uploads

    def change(self, operation: str, given: dict[str, Any]) -> dict[str, Any]:
        uploads, url = self._uploads, _url(given)
        uploads.policy.note_upload(f"s3://{given.get('Bucket', '')}")
        if operation in ("PutObject", "CopyObject"):
            uploads.write(url, self._contents(given))
        elif operation in ("UploadPart", "UploadPartCopy"):
            with open(self._part(url, given), "wb") as file:
                shutil.copyfileobj(self._contents(given), file)
        elif operation == "CompleteMultipartUpload":
            with uploads.open(url, "wb") as whole:
                for part in given["MultipartUpload"]["Parts"]:
                    with open(self._part(url, part), "rb") as file:
                        shutil.copyfileobj(file, whole)
                    os.unlink(self._part(url, part))
        elif operation == "DeleteObject":
            uploads.delete(url)
        elif operation == "DeleteObjects":
            for each in given["Delete"]["Objects"]:
                uploads.delete(_url({**given, **each}))
            return {"Deleted": given["Delete"]["Objects"]}
        tagged = {"ETag": _TAG}
        return {**tagged, "UploadId": "0", "CopyObjectResult": tagged, "CopyPartResult": tagged}

    def read(self, operation: str, given: dict[str, Any]) -> dict[str, Any]:
        from botocore.response import StreamingBody

        url = _url(given)
        if not self._uploads.exists(url):
            code = "NoSuchKey" if operation == "GetObject" else "404"
            error = {"Error": {"Code": code, "Message": "Not Found"}}
            raise self._client.exceptions.from_code(code)(error, operation)
        size = self._uploads.size(url)
        facts = {"ContentLength": size, "ETag": _TAG, "LastModified": self._uploads.time(url)}
        if operation == "HeadObject":
            return facts
        first, _, last = given.get("Range", "bytes=0-").partition("=")[2].partition("-")
        start = int(first) if first else max(size - int(last), 0)
        with self._uploads.open(url, "rb") as file:
            file.seek(start)
            data = file.read(int(last) + 1 - start if first and last else -1)
        body = StreamingBody(io.BytesIO(data), len(data))
        span = f"bytes {start}-{start + len(data) - 1}/{size}"
        return {**facts, "Body": body, "ContentLength": len(data), "ContentRange": span}

    def amend_listing(self, given: dict[str, Any], page: dict[str, Any]) -> None:
        """Leave out what the job has changed, and add to the last page what it has written."""
        uploads, top, prefix = self._uploads, f"s3://{given['Bucket']}/", given.get("Prefix", "")
        if not (changed := uploads.changed(top + prefix)):
            return
        files = [row for row in page.pop("Contents", []) if top + row["Key"] not in changed]
        folders = {row["Prefix"] for row in page.pop("CommonPrefixes", [])}
        delimiter = given.get("Delimiter")
        for url in [] if page.get("IsTruncated") else filter(uploads.exists, changed):
            rest = url[len(top + prefix) :]
            if delimiter and delimiter in rest:
                folders.add(prefix + rest.partition(delimiter)[0] + delimiter)
            else:
                facts = {"Size": uploads.size(url), "ETag": _TAG, "LastModified": uploads.time(url)}
                files.append({"Key": prefix + rest, **facts})
        if files:
            page["Contents"] = sorted(files, key=lambda row: row["Key"])
        if folders:
            page["CommonPrefixes"] = [{"Prefix": folder} for folder in sorted(folders)]
        page["KeyCount"] = len(files) + len(folders)

    def _contents(self, given: dict[str, Any]) -> Any:
        if (source := given.get("CopySource")) is None:
            body = given.get("Body", b"")
            body = body.encode() if isinstance(body, str) else body
            return body if hasattr(body, "read") else io.BytesIO(body)
        if isinstance(source, str):
            bucket, _, key = unquote(source).lstrip("/").partition("/")
            source = {"Bucket": bucket, "Key": key}
        span = {"Range": given["CopySourceRange"]} if "CopySourceRange" in given else {}
        return io.BytesIO(self._client.get_object(**source, **span)["Body"].read())

    def _part(self, url: str, part: dict[str, Any]) -> str:
        return f"{self._uploads.location(url)}.{part['PartNumber']}"


def _url(given: dict[str, Any]) -> str:
    return f"s3://{given.get('Bucket', '')}/{given.get('Key', '')}"
