"""Writes one remote file so that it appears whole or not at all."""

import io
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from shardkit.errors import StorageError
from shardkit.storage.ranges import SeekableStream
from shardkit.storage.remote.failures import remote_errors
from shardkit.storage.remote.pacing import BRIEF, Patience
from shardkit.storage.remote.requests import Limits, endpoint_of
from shardkit.storage.store import temporary_name
from shardkit.storage.urls import is_object_store, is_s3, join_url, split_url

PART_SIZE = 32 << 20  # S3 takes 10,000 parts, so a shard may have 312 GiB.
_STEP = 1 << 20  # The most that botocore takes of a body at once.


def start_upload(url: str) -> "Upload":
    return _S3Upload(url) if is_s3(url) else _FileUpload(url)


class Upload(io.RawIOBase):
    """A file being written in parts. All but the last have the same size, as Cloudflare R2 requires."""

    def __init__(self, url: str) -> None:
        self._url, self._endpoint = url, endpoint_of(url)
        self._part = bytearray()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data)
        rest = view.cast("B") if view.nbytes else memoryview(b"")
        while len(rest) > (room := PART_SIZE - len(self._part)):
            self._part += rest[:room]
            self._send(self._part, is_last=False)
            self._part, rest = bytearray(), rest[room:]
        self._part += rest
        return view.nbytes

    def commit(self) -> None:
        self._send(self._part, is_last=True)

    @abstractmethod
    def discard(self) -> None:
        """Drop what has been sent, if that takes little time. Never raises."""

    @abstractmethod
    def _send(self, part: bytearray, is_last: bool) -> None: ...


class _S3Upload(Upload):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        bucket, key, _ = self._endpoint.backend.system.split_path(url)
        self._names = {"Bucket": bucket, "Key": key}
        self._sent: list[dict[str, Any]] = []

    def discard(self) -> None:
        if "UploadId" in self._names:
            with suppress(StorageError, CancelledError):
                _call_s3(self._url, "abort_multipart_upload", patience=BRIEF, **self._names)

    def _send(self, part: bytearray, is_last: bool) -> None:
        if "UploadId" not in self._names:
            if is_last:
                _call_s3(self._url, "put_object", part, **self._names)
                return
            self._names["UploadId"] = _call_s3(self._url, "create_multipart_upload", **self._names)["UploadId"]
        number = len(self._sent) + 1
        reply = _call_s3(self._url, "upload_part", part, PartNumber=number, **self._names)
        self._sent.append(
            {"PartNumber": number} | {key: reply[key] for key in ("ETag", "ChecksumSHA256") if key in reply}
        )
        if is_last:
            _call_s3(self._url, "complete_multipart_upload", MultipartUpload={"Parts": self._sent}, **self._names)


class _Body(SeekableStream):
    """Bytes to send, which note when the connection last took some."""

    def __init__(self, data: bytearray) -> None:
        super().__init__(len(data))
        self._data, self.moved = memoryview(data), monotonic()

    def readinto(self, buffer: Any) -> int:
        piece = self._data[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position, self.moved = self._position + len(piece), monotonic()
        return len(piece)

    def close(self) -> None:
        """aiohttp closes what it has sent, which botocore may want to send again."""


def _call_s3(
    url: str, operation: str, data: bytearray | None = None, patience: Patience | None = None, **parameters: Any
) -> dict[str, Any]:
    endpoint = endpoint_of(url)
    call = endpoint.backend.method("call_s3")

    def attempt(limits: Limits) -> dict[str, Any]:
        body = _Body(data or bytearray())
        # Joining the parts may take minutes, in which the server sends blanks. botocore notices if those stop.
        limit = float("inf") if operation == "complete_multipart_upload" else limits.of(min(len(data or b""), _STEP))
        sent = parameters if data is None else {**parameters, "Body": body}
        return endpoint.backend.run(partial(call, operation, **sent), lambda: monotonic() - body.moved > limit)

    return endpoint.retried(url, "write", attempt, patience)


class _FileUpload(Upload):
    """Through the backend's own file. An object store shows it once committed; others get a temporary name."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        folder, name = split_url(url)
        self._target = url if is_object_store(url) else join_url(folder, temporary_name(name))
        self._backend, self._sent = self._endpoint.backend, 0
        self._file: Any = None

    def discard(self) -> None:
        file, self._file = self._file, None
        if file is None:
            return
        end = monotonic() + BRIEF.stall
        with suppress(Exception):
            if self._target == self._url:
                file.closed = True  # Or the collector would complete the upload.
                self._backend.run(file.discard, lambda: monotonic() > end, blocks=True)
            else:
                file.close()
                self._backend.call("rm_file", self._target, limit=BRIEF.stall)

    def _send(self, part: bytearray, is_last: bool) -> None:
        backend, url, data = self._backend, self._url, bytes(part)
        if is_last and not self._sent and self._target == url:
            self._retried(lambda limits: backend.call("pipe_file", url, data, limit=limits.of(len(data))))
            return
        if not self._sent:
            self._retried(lambda limits: self._begin(data))
        elif type(self._file).__name__ == "GCSFile":
            self._retried(lambda limits: self._resume(data, is_last))
        else:  # Another backend might append a part twice.
            with remote_errors(url, "write"):
                self._file.write(data)
        self._sent += len(data)
        if is_last:
            with remote_errors(url, "write"):
                self._file.close()
                if self._target != url:
                    backend.system.mv(backend.path_of(self._target), backend.path_of(url))

    def _retried(self, attempt: Callable[[Limits], None]) -> None:
        self._endpoint.retried(self._url, "write", attempt)

    def _begin(self, data: bytes) -> None:
        self.discard()
        system, path_of = self._backend.system, self._backend.path_of
        if self._target != self._url:
            system.makedirs(path_of(split_url(self._url)[0]), exist_ok=True)
        self._file = system.open(path_of(self._target), "wb", block_size=PART_SIZE)
        self._file.write(data)

    def _resume(self, data: bytes, is_last: bool) -> None:
        """gcsfs keeps what it could not send, and a part names its offset, so it may be sent again."""
        if self._file.tell() == self._sent:
            self._file.write(data)
        self._file.forced = False
        self._file.flush(force=is_last)


def abort_uploads(folder: str, is_ours: Callable[[str], object]) -> None:
    """Drop the unfinished uploads of killed writers, which S3 keeps and bills for. Other stores let them expire."""
    if not is_s3(folder):
        return
    bucket, _, prefix = endpoint_of(folder).backend.path_of(folder).rstrip("/").partition("/")
    prefix = f"{prefix}/" if prefix else ""
    markers: dict[str, Any] = {}
    with suppress(StorageError):  # These calls take rights that a writer may lack.
        while True:
            page = _call_s3(folder, "list_multipart_uploads", Bucket=bucket, Prefix=prefix, **markers)
            for upload in page.get("Uploads", ()):
                if is_ours(upload["Key"].removeprefix(prefix)):
                    with suppress(StorageError):
                        names = {name: upload[name] for name in ("Key", "UploadId")}
                        _call_s3(folder, "abort_multipart_upload", Bucket=bucket, **names)
            following = {name: page.get(f"Next{name}", "") for name in ("KeyMarker", "UploadIdMarker")}
            if not page.get("IsTruncated") or following == markers:
                return
            markers = following
