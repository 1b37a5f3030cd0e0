"""`DecodeVideo` gives the frames of a plain decode from the front, whatever the file."""

import ctypes
import gc
import io
import struct
import sys
import tracemalloc

import numpy as np
import psutil
import pytest
from running import collect
from watching import leaving_nothing

import headrace as hr
from headrace import formats
from headrace import transforms as T

av = pytest.importorskip("av")

from videos import picture, plain_decode, remuxed, video  # noqa: E402


def decoded(file, *arguments, **options):
    return T.DecodeVideo(*arguments, **options)({"video": file})["video"]


def copies(file, count):
    return hr.Pipeline([{"video": file}] * count)


def from_second_keyframe(packets):
    return packets[[at for at, packet in enumerate(packets) if packet.is_keyframe][1] :]


def in_decode_order(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2 * packet.duration
    return packets


REGULAR = {
    **{
        f"{codec}-{container}": lambda codec=codec, container=container: video(codec, container)
        for codec in ("h264", "h264-open", "h264-baseline", "hevc", "hevc-layers", "vp9", "av1")
        for container in ("mp4", "matroska")
    },
    "vp9-webm": lambda: video("vp9", "webm"),
    "av1-webm": lambda: video("av1", "webm"),
    "mpeg4-avi": lambda: video("mpeg4", "avi"),
    "uneven-mp4": lambda: video(uneven=True),
    "uneven-matroska": lambda: video("h264", "matroska", uneven=True),
    "late-mp4": lambda: video(first=50),
    "late-matroska": lambda: video("h264", "matroska", first=50),
    "edit-list": lambda: video("h264-open", first=-5),
    "edit-list-past-a-keyframe": lambda: video("h264-open", first=-15),
    "no-edit-list": lambda: video(use_editlist="0"),
    "fragmented": lambda: video(movflags="frag_keyframe"),
    "no-count-or-duration": lambda: video("vp8", "webm", live="1"),
    "10-bit": lambda: video("hevc", pixels="yuv420p10le"),
    "odd-size": lambda: video("vp9", size=(45, 67)),
}
IRREGULAR = {
    "gradual-refresh": lambda: video("h264-refresh"),
    "h264-avi": lambda: video("h264", "avi"),
    "starts-in-an-open-group": lambda: remuxed([video("h264-open")], "matroska", from_second_keyframe),
    "starts-between-keyframes": lambda: remuxed([video()], "mp4", lambda packets: packets[5:]),
    "wrong-timestamps": lambda: remuxed([video()], "mp4", in_decode_order),
}


@pytest.mark.parametrize("name", REGULAR | IRREGULAR)
def test_every_clip_has_the_frames_of_a_plain_decode(name):
    file = (REGULAR | IRREGULAR)[name]()
    frames = np.stack(plain_decode(file))
    numbers = {frame.tobytes(): number for number, frame in enumerate(frames)}
    for sample in collect(copies(file, 24).map(T.DecodeVideo(4, stride=3))):
        first = numbers[sample["video"][0].tobytes()]
        np.testing.assert_array_equal(sample["video"], frames[first : first + 10 : 3], strict=True)
    np.testing.assert_array_equal(decoded(file, len(frames)), frames, strict=True)
    middle = (len(frames) - 5) // 2
    np.testing.assert_array_equal(decoded(file, 3, 2, "center"), frames[middle : middle + 5 : 2])


@pytest.mark.parametrize("name", ["uneven-mp4", "uneven-matroska", "late-mp4", "edit-list", "h264-open-mp4"])
def test_a_start_in_seconds_is_the_frame_on_show_by_then(name):
    file = REGULAR[name]()
    with av.open(io.BytesIO(file)) as source:
        times = [frame.time for frame in source.decode(video=0)]
    for time, frame in zip(times, plain_decode(file), strict=True):
        for late in 0, 0.03:
            np.testing.assert_array_equal(decoded(file, 1, start=time - times[0] + late)[0], frame)


def test_a_random_start_is_drawn_for_each_sample_and_epoch_and_covers_the_file():
    file = video(count=8)
    numbers = {frame.tobytes(): number for number, frame in enumerate(plain_decode(file))}
    pipe = copies(file, 30).map(T.DecodeVideo(3, stride=2)).repeat(2)
    starts = [[numbers[each["video"][0].tobytes()] for each in collect(pipe, workers)] for workers in (0, 2)]
    assert starts[0] == starts[1] and starts[0][:30] != starts[0][30:] and set(starts[0]) == {0, 1, 2, 3}


@pytest.mark.parametrize("start", ["random", "center", 0, 99])
def test_a_short_file_repeats_its_last_frame(start):
    frames = np.stack(plain_decode(video(count=8)))
    numbers = [7] * 5 if start == 99 else [0, 3, 6, 7, 7]
    np.testing.assert_array_equal(decoded(video(count=8), 5, 3, start), frames[numbers])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_only_the_clip_and_the_frames_that_it_refers_to_are_decoded(container, monkeypatch):
    from headrace.transforms import video_frames

    file, real, count = video("h264", container), video_frames._from_keyframe, [0]

    class Counting:
        def __init__(self, stream):
            vars(self).update(container=stream.container, decoder=stream.codec_context, codec_context=self)

        def __setattr__(self, name, value):
            setattr(self.decoder, name, value)

        def decode(self, packet):
            count[0] += len(frames := self.decoder.decode(packet))
            return frames

    monkeypatch.setattr(video_frames, "_from_keyframe", lambda stream, *rest: real(Counting(stream), *rest))
    monkeypatch.delattr(video_frames, "frame_times")
    decoded(file, 2, stride=4, start=28 / 25)
    assert count[0] == 4  # Frames 28 and 32, the keyframe 24, and 26, which other B-frames refer to.


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_turned_as_the_rotation_tag_says(container, degrees, mirrored):
    file = video("h264", container, count=2, matrix=(degrees, mirrored))
    upright = np.rot90(np.stack(plain_decode(file)), degrees // 90, (1, 2))
    np.testing.assert_array_equal(decoded(file, 2), upright[:, :, ::-1] if mirrored else upright, strict=True)


@pytest.mark.parametrize("pixels", ["yuv444p", "yuv420p", "yuv420p10le"])
@pytest.mark.parametrize(
    ("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("full", [False, True])
def test_colours_follow_the_files_matrix_and_range(pixels, matrix, red, blue, full):
    colour = np.array([200, 40, 90])
    luma = colour @ [red, 1 - red - blue, blue]
    values = np.array([luma, (colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    values = np.add(values, (0, 128, 128)) if full else np.add(values / 255 * (219, 224, 224), (16, 128, 128))
    frame = av.VideoFrame(64, 64, pixels)
    for plane, value in zip(frame.planes, values, strict=True):
        level = np.uint16(round(value * 4)) if pixels.endswith("10le") else np.uint8(round(value))
        plane.update(np.full(plane.buffer_size // level.itemsize, level))
    frame.colorspace, frame.color_range = matrix, 1 + full
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", 25, {"qp": "1"}, height=64, width=64, pix_fmt=pixels)
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1 + full
        output.mux(stream.encode(frame) + stream.encode())
    assert np.abs(decoded(file.getvalue(), 1) - colour).max() <= 3


def test_a_clip_keeps_its_first_size_when_the_video_changes_size():
    file = remuxed([video("vp9", count=8), video("vp9", count=8, size=(32, 48))], "webm")
    with av.open(io.BytesIO(file)) as source:
        scaled = [frame.to_ndarray(format="rgb24", height=64, width=96) for frame in source.decode(video=0)]
    np.testing.assert_array_equal(decoded(file, 16), scaled, strict=True)
    np.testing.assert_array_equal(decoded(file, 4, start=10 / 25), plain_decode(file)[10:14], strict=True)


ON = {"field": "video"}
JITTER, CROP = T.ColorJitter(0.4, 0.4, 0.4, 0.1, **ON), T.RandomResizedCrop(12, **ON)
CHAINS = {
    "recipe": [
        T.RandomResizedCrop(24, **ON),
        T.RandomFlip(**ON),
        T.Normalize(9, 7, **ON),
        T.ChannelsFirst(**ON),
    ],
    "passes": [T.RandomFlip(**ON), T.Resize(40, **ON), T.Pad(3, **ON), T.Resize((20, 24), **ON)],
    "normalised-first": [
        T.Normalize(9, 7, **ON),
        T.CenterCrop(44, **ON),
        T.RandomBrightness(1, **ON),
        T.Resize((9, 9), **ON),
    ],
    "means": [
        T.SubtractMean([1, 2, 3], **ON),
        T.Resize((20, 24), **ON),
        T.SubtractMean(4, 0.5, **ON),
        T.Standardize(**ON),
    ],
    "half": [
        T.Normalize(9, 7, dtype="float16", **ON),
        T.RandomApply([T.RandomFlip(**ON)]),
        T.Resize((9, 9), **ON),
    ],
    "choices": [
        T.RandomApply([T.RandomFlip(1, **ON), T.Resize(50, **ON)]),
        T.RandomChoice([T.Resize((9, 9), **ON), T.RandomCrop(9, **ON)]),
    ],
    "pixels": [T.RandAugment(**ON), T.CenterCrop(30, **ON), T.Standardize(**ON)],
    "views": [T.Views(a=[T.RandomResizedCrop(9), T.ColorJitter(0.5)], b=[T.RandomCrop(7)], **ON)],
    "colour": [JITTER, T.GaussianBlur(3, **ON), T.RandomErasing(1, **ON), CROP, T.ChannelsFirst(**ON)],
    "padding": [T.Pad(3, fill=9, **ON), T.Pad(2, padding_mode="reflect", **ON), CROP],
    "warps": [T.RandomRotation(30, expand=True, **ON), T.RandomAffine(9, **ON), CROP],
    "statistics": [T.RandomContrast(0.5, 2, **ON), T.RandomFlip(**ON), T.Standardize(**ON), CROP],
    "half-colour": [T.Normalize(0, 255, dtype="float16", **ON), JITTER, T.RandomFlip(**ON), CROP],
    "some-rows": [T.RandomApply([JITTER, T.RandomFlip(**ON)]), T.RandomChoice([JITTER, CROP]), CROP],
    "colour-views": [
        JITTER,
        T.Views(a=[JITTER, CROP], b=[T.Standardize(**ON), CROP, T.RandomFlip(**ON)], **ON),
    ],
    "functions": [
        T.RandomApply([T.Apply(np.flipud, **ON)]),
        T.Views(a=[T.Apply(np.fliplr, **ON), CROP], b=[CROP], **ON),
    ],
}


def assert_fused_equals_unfused(samples, *chain):
    clips = hr.Pipeline(samples).batch(len(samples)).map(T.DecodeVideo(3, stride=2))
    (fused,), (unfused,) = (collect(pipe.map(*chain), 0) for pipe in (clips, clips.map(dict)))
    assert fused.keys() == unfused.keys()
    for field in fused:
        np.testing.assert_array_equal(np.stack(fused[field]), np.stack(unfused[field]), strict=True)


@pytest.mark.parametrize("measured_whole", [True, False])
@pytest.mark.parametrize("name", CHAINS)
def test_fused_equals_unfused(name, measured_whole, monkeypatch):
    if not measured_whole:
        monkeypatch.setattr("headrace.transforms.fused._MEASURED_WHOLE_PIXELS", 0)
    files = [video(), video(matrix=(90,)), video("vp9", size=(45, 67)), IRREGULAR["wrong-timestamps"]()] * 2
    assert_fused_equals_unfused([{"video": file} for file in files], *CHAINS[name])


@pytest.mark.parametrize("kind", [T.MixUp, T.CutMix])
def test_clips_are_mixed_before_a_crop(kind):
    samples, mix = [{"video": video(), "label": row} for row in range(4)], kind(num_classes=4, **ON)
    assert_fused_equals_unfused(samples, JITTER, mix, CROP)
    assert_fused_equals_unfused(samples, T.RandomApply([mix, T.RandomFlip(**ON)], 0.8), CROP)


def large_clips(count):
    return copies(video("h264-baseline", count=2, size=(1080, 1920)), count)


def most_frames_held(name, clips):
    """The peak of NumPy's memory, in 1080p frames of uint8. Each clip has 32."""
    collect(copies(video(), 8).map(T.DecodeVideo(2), *CHAINS[name]))  # Compiling kernels takes memory too.
    pipe = large_clips(clips).batch(clips).map(T.DecodeVideo(32), *CHAINS[name])
    tracemalloc.start()
    try:
        collect(pipe)
        return tracemalloc.get_traced_memory()[1] / (1080 * 1920 * 3)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe", "passes", "views"])
def test_a_large_clip_is_never_held_whole(name):
    assert most_frames_held(name, clips=6) < 4


@pytest.mark.parametrize("name", ["normalised-first", "means"])
def test_a_large_clip_is_never_held_whole_as_floats(name):
    assert most_frames_held(name, clips=1) < 4 * np.float32().itemsize


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["pixels", "colour", "padding", "warps", "statistics", "half-colour", "some-rows", "colour-views"]
)
def test_no_transform_before_the_crop_holds_a_large_clip_whole(name):
    assert most_frames_held(name, clips=2) < 16


@pytest.mark.slow
def test_a_large_clip_stays_undecoded_beside_small_ones():
    large = video("h264-baseline", count=2, size=(1080, 1920))
    samples = [{"video": file} for file in [video()] * 7 + [large]]
    chain = T.RandomApply([T.RandomContrast(0.5, 1.5, **ON)]), CROP
    assert_fused_equals_unfused(samples, *chain)
    tracemalloc.start()
    try:
        for seed in range(4):
            collect(hr.Pipeline(samples, seed=seed).batch(8).map(T.DecodeVideo(32), *chain))
        assert tracemalloc.get_traced_memory()[1] < 16 * 1080 * 1920 * 3
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("function", [[], [dict]])
def test_a_thread_holds_one_large_clip_at_a_time_for_a_users_code(function):
    counts = []

    class Count(T.Transform, pure=True):
        def edit(self, fields, draws):
            counts.append(len(fields[self.field]))

    pipe = (
        large_clips(64)
        .map(T.DecodeVideo(11), Count(**ON))
        .map(*function, CROP, on="thread" if function else None)
    )
    collect(pipe.batch(64), 2)
    assert counts == [1] * 64


def test_a_forgotten_field_or_decoder_gets_its_remedy():
    with pytest.raises(hr.SampleError, match=r"\['video'\]. Pass the right one as field= to each transform"):
        collect(copies(video(), 1).map(T.DecodeVideo(2), T.RandomFlip()))
    with pytest.raises(hr.SampleError, match=r"Put DecodeVideo\(frames\) first"):
        collect(copies(video(), 1).map(T.RandomFlip(**ON)))


def test_a_clip_weighs_what_its_frames_take():
    assert T.DecodeVideo(5).decoded_bytes(video(), shrinks=False) == decoded(video(), 5).nbytes
    assert T.DecodeVideo(5).decoded_bytes(b"junk", shrinks=False) == 0


def index_first(folder):
    path = folder / "first.mp4"  # FFmpeg moves the index by opening the file again.
    with (
        av.open(io.BytesIO(video())) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux(video=0)):
            packet.stream = stream
            output.mux(packet)
    return path.read_bytes()


def sound_only():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream, frame = (
            output.add_stream("aac", 8000),
            av.AudioFrame.from_ndarray(np.zeros((2, 1024), "f4"), "fltp"),
        )
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def overwritten(file):
    """The file, with other bytes at the start of its second packet."""
    with av.open(io.BytesIO(file)) as source:
        at = list(source.demux(video=0))[1].pos
    return file[:at] + b"\xff" * 8 + file[at + 8 :]


def stating_size(side):
    at = video().index(b"avc1", video().index(b"stsd")) + 28
    return video()[:at] + struct.pack(">HH", side, side) + video()[at + 4 :]


BAD = {
    "empty": (lambda folder: b"", "is empty"),
    "text": (lambda folder: b"not a video\n" * 50, "not a supported type"),
    "image": (lambda folder: b"P6 96 64 255 " + picture(0).tobytes(), "not a supported type"),
    "sound": (lambda folder: sound_only(), "no video stream"),
    "cut-mp4": (lambda folder: video()[:-900], "cut short"),
    "cut-after-its-index": (lambda folder: index_first(folder)[:-50], "cut short"),
    "only-its-index": (
        lambda folder: index_first(folder).partition(b"mdat")[0][:-4],
        "cut short|no video frame",
    ),
    "cut-fragment": (lambda folder: video(movflags="frag_keyframe+skip_trailer")[:-50], "cut short"),
    "cut-matroska": (lambda folder: video("h264", "matroska")[:-500], "cut short"),
    "cut-recording": (lambda folder: video("vp8", "webm", live="1")[:-50], "cut short"),
    "cut-avi": (lambda folder: video("mpeg4", "avi")[:-900], "cut short"),
    "damaged": (lambda folder: overwritten(video()), "damaged"),
    "too-large": (lambda folder: stating_size(8000), "8000 by 8000, over the limit of 40,000,000 pixels"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_a_sample_error_that_names_it(name, tmp_path):
    make, message = BAD[name]
    (tmp_path / "bad.video").write_bytes(make(tmp_path))
    (tmp_path / "good.video").write_bytes(video())
    pipe = hr.Pipeline(formats.Files(tmp_path / "*.video")).map(T.DecodeVideo(2, start=0, field="data"))
    with pytest.raises(hr.SampleError, match=rf"bad\.video.*({message})"):
        collect(pipe)
    assert len(collect(pipe, on_error="skip")) == 1


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nother.mp4\n#EXT-X-ENDLIST\n",
        '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period>'
        '<AdaptationSet mimeType="video/mp4">'
        "<Representation><BaseURL>other.mp4</BaseURL></Representation></AdaptationSet></Period></MPD>",
    ],
)
def test_a_playlist_is_not_followed(text, tmp_path, monkeypatch):
    (tmp_path / "other.mp4").write_bytes(video())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hr.FormatError, match="not a supported type"):
        decoded(text.encode(), 1)


def test_limits_hold_for_a_files_length_a_frame_that_its_header_understates_and_a_clip(monkeypatch):
    from headrace.transforms import video_frames

    with pytest.raises(
        ValueError, match="100000 frames of 96 by 64, is over the limit of 600,000,000 pixels"
    ):
        decoded(video(), 100_000)
    monkeypatch.setattr(video_frames, "MAX_FRAMES", 39)
    for file in video(), video("vp8", "webm", live="1"):
        with pytest.raises(hr.FormatError, match="longer than the limit of 39 frames"):
            decoded(file, 1)
    monkeypatch.undo()
    monkeypatch.setitem(video_frames._LIMITED, "max_pixels", "1000")
    with pytest.raises(hr.FormatError):
        decoded(stating_size(16), 1)


@pytest.mark.parametrize(
    "options",
    [{"frames": 0}, {"frames": 2.0}, {"stride": 0}, {"stride": True}, {"start": "end"}, {"start": -1}],
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        T.DecodeVideo(**{"frames": 1} | options)


def test_a_missing_extra_is_named(monkeypatch):
    file = video()
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"pip install 'headrace\[video\]'"):
        decoded(file, 1)


def allocated_bytes():
    """What glibc has handed out. The resident size also grows for a while as the heap fragments."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    gc.collect()
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Info
    counts = mallinfo().counts
    return counts[4] + counts[7]  # In mapped blocks, and in the heaps.


@pytest.mark.slow
def test_ten_thousand_clips_leak_no_memory_and_no_descriptor():
    files = [video(), video("hevc", "matroska"), video("vp9", "webm"), video("av1"), video(matrix=(90,))]
    files += [video("h264", "avi"), video()[:-900], overwritten(video())]
    pipe = (
        hr.Pipeline([{"video": file} for file in files]).map(T.DecodeVideo(4, 2), *CHAINS["recipe"]).repeat()
    )
    process, held = psutil.Process(), []
    with leaving_nothing(), pipe.open(workers=2, on_error="skip") as run:
        for count, _ in zip(range(12_001), run, strict=False):
            if count in (2_000, 12_000):
                held.append((allocated_bytes(), process.num_fds()))
    assert held[1][0] - held[0][0] < 8e6 and held[1][1] == held[0][1]


def test_a_tag_that_is_not_utf_8_does_no_harm():
    file = video(container="matroska")
    assert b"Lavf" in file
    tagged = file.replace(b"Lavf", b"L\xff\xfef")
    assert np.array_equal(decoded(tagged, 4, start=0), decoded(file, 4, start=0))
