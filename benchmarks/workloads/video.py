"""Clips for action recognition: some frames from a random place in each file, cropped and resized."""

import io
import random
from functools import cache
from pathlib import Path

import numpy as np
from harness import CACHE, Data, Workload, published

from workloads import _loaders, _photos
from workloads._augment import SIZE, random_box

FILES, RATE, LENGTH, GROUP = 32, 30, 300, 60
HEIGHT, WIDTH = 256, 340
FRAMES, STRIDE, BATCH = 16, 2, 8
SPAN = (FRAMES - 1) * STRIDE + 1
NAMES = 32  # For each file, so that an epoch is long.
RED_LEVELS = 200 / LENGTH  # For each frame.


def build():
    """Pans across photographs. The red of a frame tells its number, and the blue its file, in any crop."""
    import av
    import cv2

    photos = _photos.build()
    root = CACHE / "data" / f"videos-{photos.path.name}"

    def write(photo, label, folder):
        grey = cv2.resize(cv2.imread(photo, cv2.IMREAD_GRAYSCALE), (2 * WIDTH, 2 * HEIGHT)) // 2 + 64
        folder.mkdir()
        with av.open(folder / "0.mp4", "w") as file:
            options = {"crf": "16", "x264-params": f"keyint={GROUP}:scenecut=0"}
            stream = file.add_stream("libx264", RATE, options, height=HEIGHT, width=WIDTH)
            for number in range(LENGTH):
                zoom = 0.7 + number / 1000
                pan = np.array([[zoom, 0, -0.4 * number], [0, zoom, -0.3 * number]])
                image = np.full((HEIGHT, WIDTH, 3), (25 + number * RED_LEVELS, 0, 16 + 7 * label), np.uint8)
                image[..., 1] = cv2.warpAffine(grey, pan, (WIDTH, HEIGHT))
                file.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
            file.mux(stream.encode())
        for number in range(1, NAMES):
            (folder / f"{number}.mp4").symlink_to("0.mp4")

    if not root.exists():
        with published(root) as folder:
            for label, (photo, _) in enumerate(_photos.listing(photos.path)[:FILES]):
                write(photo, label, folder / f"{label:04}")
    size = np.mean([len(file.read_bytes()) for file in root.glob("*/0.mp4")])
    return Data(
        root, f"{photos.note} Made from them: {FILES} videos at {size * 8 * RATE / LENGTH / 1000:.0f} kb/s."
    )


def check(root, output):
    clips, labels = output["video"], output["label"].ravel()
    clips = clips.transpose(0, 1, 3, 4, 2) if clips.shape[2] == 3 else clips
    assert clips.dtype == np.uint8, f"clips are {clips.dtype}"
    assert clips.shape == (len(labels), FRAMES, SIZE, SIZE, 3), f"clips have the shape {clips.shape}"
    red, _, blue = clips.mean(axis=(2, 3)).transpose(2, 0, 1)
    assert np.abs(blue.mean(axis=1) - (16 + 7 * labels)).max() < 4, "a clip is not from its label's file"
    stride = np.polyfit(np.arange(FRAMES), red.T, 1)[0].mean() / RED_LEVELS
    assert abs(stride - STRIDE) < 0.3, f"the stride is {stride:.1f}"
    assert np.ptp(red[:, 0]) > 50, "the clips start at one place"


workload = Workload(
    "10 s of H.264 at 340 by 256, with a keyframe every 2 s: 16 frames at stride 2 from a random start, "
    "random resized crop 224 (bilinear, no antialias), uint8, batch 8. An item is a clip.",
    check,
    data=build,
    stretch=2,
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    steps = T.DecodeVideo(FRAMES, STRIDE), T.RandomResizedCrop(SIZE, antialias=False, field="video")
    return hr.Pipeline(formats.VideoFolder(root)).shuffle().map(*steps).batch(BATCH).repeat()


def random_numbers(count):
    first = random.randint(0, count - SPAN)
    return range(first, first + SPAN, STRIDE)


@cache
def opencv():
    import cv2

    cv2.setNumThreads(1)
    return cv2


def resize_with_opencv(frames, out):
    left, top, width, height = random_box(WIDTH, HEIGHT)
    for frame, target in zip(frames, out, strict=True):
        opencv().resize(frame[top : top + height, left : left + width], (SIZE, SIZE), target)
    return out


def new_clip():
    return np.empty((FRAMES, SIZE, SIZE, 3), np.uint8)


def load_with_torchcodec(video):
    from torchcodec.decoders import VideoDecoder

    # The approximate mode reads no packet in advance, and is exact at a constant frame rate.
    decoder = VideoDecoder(video[0], dimension_order="NHWC", seek_mode="approximate")
    numbers = random_numbers(len(decoder))
    frames = decoder.get_frames_in_range(numbers.start, numbers.stop, STRIDE).data
    return {"video": resize_with_opencv(frames.numpy(), new_clip()), "label": video[1]}


@workload.peer("torchcodec", environment="torch")
def torchcodec(root):
    return _loaders.torch_loader(load_with_torchcodec, _photos.listing(root), BATCH, shuffle=True)


def load_with_spdl(video):
    import spdl.io

    numbers = random_numbers(LENGTH)
    window = max(numbers.start - 0.5, 0) / RATE, (numbers.stop - 0.5) / RATE
    packets = spdl.io.demux_video(video[0], timestamp=window)
    filters = f"trim=start={window[0]}:end={window[1]},framestep={STRIDE},format=rgb24"
    config = spdl.io.decode_config(decoder_options={"threads": "1"})
    frames = spdl.io.decode_packets(packets, filter_desc=filters, decode_config=config)
    pixels = spdl.io.to_numpy(spdl.io.convert_frames(frames))
    return {"video": resize_with_opencv(pixels, new_clip()), "label": video[1]}


@workload.peer("spdl")
def spdl(root):
    return _loaders.spdl_loader(load_with_spdl, _photos.listing(root), BATCH, shuffle=True, processes=False)


def frames_with_pyav(path):
    """It relies on the constant frame rate, probes nothing, and skips every frame that it can."""
    import av

    unprobed = {"probesize": "32", "codec_whitelist": "none"}
    with av.open(io.BytesIO(Path(path).read_bytes()), options=unprobed) as file:
        stream = file.streams.video[0]
        decoder, ticks = stream.codec_context, int(1 / (RATE * stream.time_base))
        decoder.thread_count = 1
        wanted = {number * ticks for number in random_numbers(stream.frames)}
        file.seek(min(wanted), stream=stream)
        unsent = set(wanted)
        for packet in file.demux(stream):
            decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            unsent.discard(packet.pts)
            for frame in decoder.decode(packet) + ([] if unsent else decoder.decode(None)):
                if frame.pts in wanted:
                    yield frame.to_ndarray(format="rgb24", threads=1)
            if not unsent:
                return


@workload.limit
def limit(root):
    videos = _loaders.endless(_photos.listing(root), shuffle=True)
    clips, labels = np.empty((BATCH, FRAMES, SIZE, SIZE, 3), np.uint8), np.empty(BATCH, np.int64)
    while True:
        for row, out in enumerate(clips):
            path, labels[row] = next(videos)
            resize_with_opencv(frames_with_pyav(path), out)
        yield {"video": clips, "label": labels}
