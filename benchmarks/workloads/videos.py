"""Videos made by ffmpeg."""

from pathlib import Path

from benchmarks.workloads.commands import run

WIDTH, HEIGHT, FPS = 320, 240, 15
KEYFRAME_INTERVAL = 250
DESCRIPTION = (
    f"ffmpeg's moving test pattern, H.264, {WIDTH}x{HEIGHT} at {FPS} frames a second, with a keyframe every "
    f"{KEYFRAME_INTERVAL} frames (x264's default)"
)


def ffmpeg(*arguments: object) -> None:
    run("ffmpeg", "-nostdin", "-loglevel", "error", *arguments)


def encode(path: Path, seconds: int, hue: int = 0) -> None:
    pattern = f"testsrc2=size={WIDTH}x{HEIGHT}:rate={FPS}:duration={seconds},hue=h={hue}"
    ffmpeg("-f", "lavfi", "-i", pattern, "-c:v", "libx264", "-g", KEYFRAME_INTERVAL, "-pix_fmt", "yuv420p", path)
