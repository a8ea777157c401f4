"""Turn decoded frames into upright RGB arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.sources.video_container import bad_video, load_av


class UprightRgb:
    """Converts the frames of one video. The first fixes the size and orientation of all."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._av = load_av(path)
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._size: tuple[int, int] | None = None
        self._matrix = (1, 0, 0, 1)

    def __call__(self, frame: Any) -> NDArray[np.uint8]:
        if self._size is None:
            self._size = frame.width, frame.height
            if (stated := frame.side_data.get("DISPLAYMATRIX")) is not None:
                a, b, _, c, d = np.frombuffer(bytes(stated), np.int32)[:5].tolist()
                self._matrix = a, b, c, d
        try:
            pixels = self._reformatter.reformat(frame, *self._size, format="rgb24", threads=1).to_ndarray()
        except self._av.FFmpegError as error:
            raise bad_video(self._path, f"its colours cannot be converted to RGB ({error.strerror})") from error
        return np.ascontiguousarray(_displayed(pixels, *self._matrix))


def _displayed(pixels: NDArray[np.uint8], a: int, b: int, c: int, d: int) -> NDArray[np.uint8]:
    """Apply the quarter turn or mirror nearest to the matrix, which shows (x, y) at (ax + cy, bx + dy)."""
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
