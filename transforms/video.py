"""Decoding a clip from a video file, as late as possible so that each frame is edited as it comes."""

from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass
from dataclasses import field as declare
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.transforms import media
from headrace.transforms.clips import ClipPixels, LazyClip
from headrace.transforms.decode import files_in
from headrace.transforms.fields import Fields
from headrace.transforms.fused import FusedParams
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform
from headrace.transforms.video_frames import MAX_FRAMES, Clip, Frames, frame_pixels

_RUN_BYTES = 4 << 20  # About this much is rendered in one call, while it is still in the CPU's cache.
_PAUSED_PIXELS = 10_000_000  # Decoders wait to be read only while their frames' sizes add up to this.


@dataclass(frozen=True)
class DecodeVideo(Transform, pure=True):
    """Decode a clip from an MP4, MKV, WebM or AVI file, to uint8 RGB indexed frame, height, width, channel.

    Decoding starts at the keyframe before the clip. The transforms that follow are applied to each frame as
    it is decoded. It needs the extra `video`.

    Args:
        frames: The clip's length. A file that is too short repeats its last frame.
        stride: The step from one of the clip's frames to the next, in the file's frames.
        start: `"random"`, `"center"`, or the seconds from the file's first frame.
        field: The name or position of the file's bytes in a sample.

    Raises:
        ValueError: An argument is out of range, or the field does not hold bytes.
        FormatError: A file is damaged, too large or of another type.

    Example:
        >>> import av
        >>> with av.open("black.mp4", "w") as file:
        ...     stream = file.add_stream("h264", 30, width=64, height=48)
        ...     file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), "u1"))))
        ...     file.mux(stream.encode())
        >>> T.DecodeVideo(8, stride=2)({"video": open("black.mp4", "rb").read()})["video"].shape
        (8, 48, 64, 3)
    """

    frames: int
    stride: int = 1
    start: str | float = "random"
    field: Hashable = declare(default="video", kw_only=True)
    decodes_files = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in (("frames", self.frames), ("stride", self.stride)):
            if not isinstance(value, Integral) or isinstance(value, bool) or not 1 <= value <= MAX_FRAMES:
                raise ValueError(f"{name} must be an integer from 1 to {MAX_FRAMES:,}, not {value!r}")
        media.check_start(self.start)

    def decoded_bytes(self, file: Any, shrinks: bool) -> int:
        """The size of the whole clip, unless each frame is made smaller as it is decoded."""
        if shrinks or not isinstance(file, bytes):
            return 0
        try:
            return self.frames * frame_pixels(file) * 3
        except (FormatError, ImportError):  # `edit` will report it.
            return 0

    def edit(self, fields: Fields, draws: Draws) -> None:
        files = files_in(fields, self.field)
        uniform = draws.uniform(1)[0].tolist() if self.start == "random" else [0.0] * len(files)
        clips, paused = [], 0
        for file, draw in zip(files, uniform, strict=True):
            reader = _Reader(Clip(file, int(self.frames), int(self.stride), self.start, draw))
            if (paused := paused + reader.size[0] * reader.size[1]) > _PAUSED_PIXELS:
                reader.close()
            clips.append(LazyClip(reader.runs, reader.clip.frames, reader.size))
        fields[self.field] = FusedParams(ClipPixels(clips, np.uint8, 3))


class _Reader:
    """One clip's decoder, paused at its first frame. Only a frame tells the true size and the rotation."""

    def __init__(self, clip: Clip) -> None:
        self.clip = clip
        self._paused: Frames | None = clip.decode()
        _, frame = next(self._paused)
        self._stored = {"height": frame.height, "width": frame.width}
        matrix = frame.side_data.get("DISPLAYMATRIX")
        # The matrix moves the point (x, y) to (a x + c y, b x + d y).
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(matrix, np.int32)[:5].tolist()
        self._swaps = abs(b) > abs(a)
        self._flips = (b < 0, c < 0) if self._swaps else (d < 0, a < 0)
        self.size = (frame.width, frame.height) if self._swaps else (frame.height, frame.width)

    def close(self) -> None:
        """Free the decoder. `runs` will start another."""
        if self._paused is not None:
            self._paused.close()
            self._paused = None

    def runs(self) -> Iterator[tuple[int, list[NDArray[np.uint8]]]]:
        """A place in the clip, and some frames from there on, upright and in RGB."""
        frames, self._paused = self._paused or self.clip.decode(), None
        length = -(-_RUN_BYTES // (3 * self.size[0] * self.size[1]))
        run: list[tuple[range, Any]] = []
        # One converter serves the whole clip. Otherwise each frame would set up its own.
        converter = media.library("av", "video").video.reformatter.VideoReformatter()
        with closing(frames):
            for places, frame in frames:
                run = [*run, (places, frame)] if places else []  # The clip may begin a second time.
                if len(run) == length or places.stop == self.clip.frames:
                    # Converting several frames together is quicker than between decodes.
                    with media.decoding("video"):
                        images = [
                            image for at, each in run for image in [self._upright(each, converter)] * len(at)
                        ]
                    for at in range(0, len(images), length):  # The last frame may fill many places.
                        yield run[0][0].start + at, images[at : at + length]
                    run = []

    def _upright(self, frame: Any, converter: Any) -> Any:
        import cv2

        image = converter.reformat(frame, format="rgb24", threads=1, **self._stored).to_ndarray()
        image = cv2.transpose(image) if self._swaps else image
        for axis, flips in enumerate(self._flips):
            image = cv2.flip(image, axis) if flips else image
        return image
