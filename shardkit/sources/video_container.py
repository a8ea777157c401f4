"""Open a video with PyAV, and tell faults of the file's content from faults of its storage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from shardkit.errors import BadSampleError, import_extra, storage_errors
from shardkit.sources.video_structure import is_whole

# A playlist under a video's name would otherwise make FFmpeg open the files and addresses that it lists.
_ONLY_THIS_FILE = {"protocol_whitelist": "none"}


class OpenFile(NamedTuple):
    path: str
    open: Callable[[], IO[bytes]]


def load_av(path: str) -> Any:
    return import_extra("av", "video", f"Reading the video {path}")


def bad_video(path: str, cause: str) -> BadSampleError:
    return BadSampleError(f"{path}: {cause}. Copy or download the video again, or remove it.")


class _WatchedFile:
    """Keeps an I/O error for later, because FFmpeg may take it for the end of the file or for damage."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        self.error: OSError | None = None
        self.tell = file.tell
        file.seek(0)

    def read(self, size: int) -> bytes:
        try:
            return b"" if self.error else self._file.read(size)
        except OSError as error:
            self.error = error
            return b""

    def seek(self, offset: int, whence: int) -> int:
        position = offset + (0, self.tell(), self._size)[whence]
        return self._file.seek(position) if 0 <= position <= self._size else -1


@contextmanager
def opened_video(source: OpenFile) -> Iterator[Any]:
    """The file's main video stream, set to decode on one thread."""
    av = load_av(source.path)
    with storage_errors(source.path, "read"), source.open() as file:
        if not is_whole(file):
            raise bad_video(source.path, "the video is cut short")
        watched = _WatchedFile(file)
        try:
            with av.open(watched, "r", container_options=_ONLY_THIS_FILE, metadata_errors="replace") as container:
                yield _main_stream(av, container, source.path)
        except av.FFmpegError as error:
            raise bad_video(source.path, f"it cannot be decoded as a video ({error.strerror})") from error
        finally:
            if watched.error:
                raise watched.error


def _main_stream(av: Any, container: Any, path: str) -> Any:
    streams = [video for video in container.streams.video if not video.disposition & av.stream.Disposition.attached_pic]
    if not streams:
        raise bad_video(path, "the file has no video stream")
    best = container.streams.best("video")
    stream = best if best in streams else streams[0]
    if stream.codec_context is None:
        raise bad_video(path, "PyAV has no decoder for the video's codec")
    stream.codec_context.thread_count = 1
    return stream


def packets(stream: Any, path: str) -> Iterator[Any]:
    """The stream's packets that hold data, in decoding order."""
    # In MPEG-TS every join of two pieces is flagged too, so there the decoder judges.
    flags_count = stream.container.format.name != "mpegts"
    last = None
    for packet in stream.container.demux(stream):
        if packet.is_corrupt and flags_count:
            raise bad_video(path, "the video is cut short or damaged")
        if packet.size:
            yield packet
            last = packet
    # Y4M holds frames and nothing else, and FFmpeg passes over part of one without a word.
    if stream.container.format.name == "yuv4mpegpipe" and last and last.pos + last.size < stream.container.size:
        raise bad_video(path, "the video is cut short")
