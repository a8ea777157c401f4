"""Make small videos whose frames carry their number."""

from fractions import Fraction

import av
import numpy as np

BITS = 12
BAR = 8


def numbered_frame(number):
    """A 32 x 96 picture: the number in binary, as black and white bars, above a grey strip."""
    pixels = np.full((32, BITS * BAR, 3), 128, np.uint8)
    pixels[:24] = np.repeat((number >> np.arange(BITS) & 1) * 255, BAR)[:, None]
    return pixels


def number_of(pixels):
    """Read the number back from a frame, at any size."""
    height, width = pixels.shape[:2]
    bars = pixels[height // 3, ((np.arange(BITS) + 0.5) * width / BITS).astype(int), 0]
    return int(((bars > 128) << np.arange(BITS)).sum())


def write_video(path, ticks, rate=30, codec="libx264", options=None, container_options=None, matrix=None):
    """Write frame n at `ticks[n] / rate` seconds. `matrix` is (a, b, c, d) of the display matrix."""
    with av.open(str(path), "w", container_options=container_options or {}) as container:
        stream = container.add_stream(codec, rate, options={"g": "12", **(options or {})})
        stream.height, stream.width, stream.pix_fmt = 32, BITS * BAR, "yuv420p"
        stream.codec_context.thread_count = 1
        if matrix:
            a, b, c, d = (entry << 16 for entry in matrix)
            stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        for number, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number))
            frame.pts, frame.time_base = tick, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
