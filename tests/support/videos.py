"""Small video files that PyAV writes, and a plain decode to compare with."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}),
    "h264-open": ("libx264", {"x264-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:open-gop=1"}),
    "h264-baseline": ("libx264", {"x264-params": "keyint=12:bframes=0:scenecut=0"}),
    "h264-refresh": ("libx264", {"x264-params": "keyint=8:bframes=0:scenecut=0:intra-refresh=1:ref=1"}),
    "hevc": ("libx265", {"x265-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:log-level=none"}),
    "hevc-layers": (
        "libx265",
        {"x265-params": "keyint=16:bframes=7:b-adapt=0:scenecut=0:temporal-layers=4:log-level=none"},
    ),
    "vp8": ("libvpx", {"g": "12"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2"}),
}


def picture(number, height=64, width=96):
    """A pattern that moves, with a bar whose length is the frame's number."""
    y, x = np.mgrid[:height, :width]
    image = np.stack([x * 2 + number * 3, y * 3 + number, (x + y + number * 2) // 8 % 2 * 160], -1).astype(
        "u1"
    )
    image[:8, : number % width + 1] = 255
    return image


@functools.cache
def video(
    codec="h264",
    container="mp4",
    *,
    count=40,
    size=(64, 96),
    first=0,
    uneven=False,
    pixels="yuv420p",
    matrix=None,
    **muxer_options,
):
    """A file's bytes at 25 frames a second, from the tick `first`. With `uneven`, the rate varies."""
    name, options = ENCODERS[codec]
    with av.open(file := io.BytesIO(), "w", container, container_options=muxer_options) as output:
        stream = output.add_stream(name, 25, dict(options), height=size[0], width=size[1], pix_fmt=pixels)
        if matrix:
            stream.set_display_rotation(*matrix)
        packets = []
        for number in range(count):
            frame = av.VideoFrame.from_ndarray(picture(number, *size))
            frame.pts, frame.time_base = first + number + uneven * (number**2 // 16), Fraction(1, 25)
            packets += stream.encode(frame)
        packets += stream.encode()
        for number, packet in enumerate(packets if codec == "hevc-layers" else []):
            packet.dts = number - 8  # x265's own come after some frames are shown.
        output.mux(packets)
    return file.getvalue()


def remuxed(files, container, change=lambda packets: packets):
    """The packets of some files, one file after another, in a new container."""
    with av.open(joined := io.BytesIO(), "w", container) as output:
        stream, end = None, 0
        for file in files:
            with av.open(io.BytesIO(file)) as source:
                stream = stream or output.add_stream_from_template(source.streams.video[0])
                packets = change([packet for packet in source.demux(video=0) if packet.size])
                for packet in packets:
                    packet.pts, packet.dts, packet.stream = packet.pts + end, packet.dts + end, stream
                end = max(packet.pts + packet.duration for packet in packets)
                output.mux(packets)
    return joined.getvalue()


def plain_decode(file):
    """Every frame, in RGB."""
    with av.open(io.BytesIO(file)) as source:
        return [frame.to_ndarray(format="rgb24") for frame in source.decode(video=0)]
