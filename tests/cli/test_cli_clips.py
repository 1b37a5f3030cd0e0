"""`inspect`, `check` and `preview` on audio and video."""

import sys

import numpy as np
import pytest
from command import PIXELS, decoded, encoded, image_folder, put, refusal, result, run
from sounds import by_ffmpeg, by_soundfile, signal, tar_of
from videos import video

from headrace import formats
from headrace import transforms as T

WAV = by_soundfile(signal(1, 8000, 1), 8000)
FLAC = by_soundfile(signal(3, 16000), 16000, "FLAC")
WEBM = by_ffmpeg(signal(1, 48000), 48000, "webm", "libopus")
MP4, TURNED = video(), video(count=10, matrix=(90,))
COVER = encoded(PIXELS[0])


def folder(root, files):
    for name, file in files.items():
        put(root / name, file)
    return root


def in_parquet(root):
    pa, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    structs = [{"bytes": file, "path": None} for file in (WAV, FLAC)]
    parquet.write_table(pa.table({"speech": structs, "text": ["a", "b"]}), root / "rows.parquet")
    return root


SOUNDS = {
    "audio": lambda root: folder(root, {"a.wav": WAV, "b": FLAC, "cover.png": COVER}),
    "audio-folder": lambda root: folder(root, {"x/a.wav": WAV, "y/b.flac": FLAC, "y/cover.png": COVER}),
    "tar": lambda root: tar_of(root / "shard.tar", {"a.wav": WAV, "b.flac": FLAC}),
    "parquet": in_parquet,
}
VIDEOS = {
    "video": lambda root: folder(root, {"a.mp4": MP4, "b.mov": TURNED}),
    "video-folder": lambda root: folder(root, {"x/a.mp4": MP4, "y/b.mp4": TURNED}),
    "tar": lambda root: tar_of(root / "shard.tar", {"a.mp4": MP4, "b.mp4": TURNED}),
}


@pytest.mark.slow
@pytest.mark.parametrize("format", SOUNDS)
def test_the_commands_know_audio(tmp_path, format):
    (tmp_path / "in").mkdir()
    found = result("inspect", path := SOUNDS[format](tmp_path / "in"))
    [(name, clip)] = found["clips"].items()
    assert (found["format"], found["count"], found["fields"][name]["types"]) == (format, 2, ["FLAC", "WAV"])
    assert clip == {
        "medium": "audio",
        "seconds": {"min": 1, "mean": 2, "max": 3},
        "rates": {"8000": 1, "16000": 1},
        "channels": {"1": 1, "2": 1},
    }
    assert "seconds: 1.00 to 3.00" in run("inspect", path).out
    checked = run("check", path)
    assert checked.status == 0 and "different rates: 8000, 16000" in checked.err
    assert "3 s at 16,000 Hz" in result("preview", path, tmp_path / "out.png")["captions"][1]


@pytest.mark.parametrize("format", VIDEOS)
def test_the_commands_know_video(tmp_path, format):
    (tmp_path / "in").mkdir()
    found = result("inspect", path := VIDEOS[format](tmp_path / "in"))
    [(name, clip)] = found["clips"].items()
    assert (found["format"], found["fields"][name]["types"]) == (format, ["h264"])
    assert (clip["sizes"], clip["frame_rates"]) == ({"96x64": 1, "64x96": 1}, {"25": 2})
    assert clip["seconds"] == pytest.approx({"min": 0.4, "mean": 1, "max": 1.6})
    assert result("check", path)["good"] == 2
    assert "1.6 s, 40 frames of 96x64" in result("preview", path, tmp_path / "out.png")["captions"][0]


def test_preview_augments_all_the_frames_of_a_video_by_its_seed(tmp_path):
    def sheet(seed):
        result("preview", tmp_path / "in", tmp_path / "out.png", "--augment", "--seed", seed)
        return decoded((tmp_path / "out.png").read_bytes())

    put(tmp_path / "in/still.mp4", video(count=1))
    frames = np.split(T.Resize((100, 600))(sheet(0)[6:113, 6:646]).astype(int), 6, axis=1)
    assert frames[0].std() > 20 and all(np.abs(frame - frames[0]).mean() < 5 for frame in frames)
    assert np.array_equal(sheet(0), sheet(0)) and not np.array_equal(sheet(0), sheet(1))
    assert "no image" in refusal("preview", put(tmp_path / "a.wav", WAV), tmp_path / "out.png", "--augment")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "decoder", "rows"),
    [(make, "DecodeAudio", 64) for make in SOUNDS.values()]
    + [(make, "DecodeVideo", 8) for make in VIDEOS.values()],
)
def test_bench_decodes_clips(tmp_path, make, decoder, rows):
    found = result("bench", make(tmp_path), "--seconds", 0)
    assert decoder in found["pipeline"] and found["runs"][0]["items"] == 2 * rows


NAN = by_soundfile(np.full(100, np.nan), 8000, subtype="FLOAT")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("good", "name", "bad", "reason"),
    [
        (WAV, "b.wav", WAV[:-100], "cut short"),
        (WAV, "b.wav", b"", "empty"),
        (WAV, "b.wav", b"<html>Not found</html>", "no audio"),
        (WAV, "b.wav", NAN, "NaN"),
        (FLAC, "b.flac", FLAC[:40_000] + bytes(9) + FLAC[40_009:], "damaged"),
        (MP4, "b.mp4", MP4[:-100], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("layout", ["loose", "classes", "tar"])
def test_check_fails_a_bad_clip(tmp_path, layout, good, name, bad, reason):
    files = {name.replace("b", "a"): good, name: bad}
    if layout == "tar":
        tar_of(tmp_path / "shard.tar", files)
    else:
        folder(tmp_path / "x" if layout == "classes" else tmp_path, files)
    [fault] = result("check", tmp_path, status=1)["bad"]
    assert reason in fault["reason"] and ("record 1" if layout == "tar" else name) in fault["key"]


def test_a_video_container_with_only_sound_is_audio(tmp_path):
    folder(tmp_path, {"a.webm": WEBM, "b.webm": WEBM})
    assert result("inspect", tmp_path)["clips"]["video"]["rates"] == {"48000": 2}
    assert result("check", tmp_path)["good"] == 2


def test_a_stray_clip_does_not_hide_other_data(tmp_path):
    put(image_folder(tmp_path / "classes") / "cat/purr.wav", WAV)
    assert result("inspect", tmp_path / "classes")["format"] == "folder"
    assert result("inspect", tmp_path / "classes/cat")["format"] == "images"
    tar_of(folder(tmp_path / "shards", {"a.mp4": MP4, "b.mp4": MP4}) / "shard.tar", {"a.png": COVER})
    assert result("inspect", tmp_path / "shards")["format"] == "tar"


def test_raw_values_that_start_like_an_mp3_are_no_clips(tmp_path):
    with formats.TFRecordWriter(tmp_path / "a.tfrecord") as writer:
        for start in b"\xff\xfb\x90", b"abc", b"def":
            writer.write(formats.encode_example({"audio": start + bytes(99)}))
    assert result("check", tmp_path)["good"] == 3
    put(tmp_path / "tokens/train.bin", b"\xff\xfb\x90\0" + bytes(2000))
    assert "dtype" in refusal("inspect", tmp_path / "tokens")


def test_without_the_extra_inspect_shows_bytes_and_check_refuses(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    done = run("inspect", put(tmp_path / "a.wav", WAV))
    assert done.status == 0 and "bytes" in done.out and "headrace[audio]" in done.err
    assert "headrace[audio]" in refusal("check", tmp_path)


def test_a_waveform_is_tall_where_the_sound_is_loud(tmp_path):
    samples = signal(1, 8000, 1)
    samples[:4000] = 0
    result("preview", put(tmp_path / "a.wav", by_soundfile(samples, 8000)), tmp_path / "out.png")
    pixels = decoded((tmp_path / "out.png").read_bytes()).astype(int)
    ink = (pixels[..., 2] - pixels[..., 0] > 60).sum(axis=0)
    assert ink[20:300].max() == 1 and ink[350:630].mean() > 30


PIPELINES = """
import headrace as hr
from headrace import formats, transforms as T

sounds, videos = hr.Pipeline(formats.AudioFolder("sounds")), hr.Pipeline(formats.VideoFolder("videos"))
spans = sounds.map(T.DecodeAudio(8000, 1, 0.5)).batch(2)
planar = sounds.map(T.DecodeAudio(8000, 2)).map(lambda sample: (sample["audio"].T, sample["label"]))
small = videos.map(T.DecodeVideo(8, 4, 0), T.Resize((32, 48), field="video"))
clips = small.map(T.ChannelsFirst(field="video")).batch(2)
"""


def test_preview_draws_the_clips_of_a_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOUNDS["audio-folder"](tmp_path / "sounds")
    VIDEOS["video-folder"](tmp_path / "videos")
    put(tmp_path / "clip_pipes.py", PIPELINES.encode())

    def starts(name):
        captions = result("preview", f"clip_pipes:{name}", "out.png")["captions"]
        return [caption.partition(", peak")[0] for caption in captions]

    assert starts("spans") == ["0: 4,000 x 1", "1: 4,000 x 1"]
    assert starts("planar") == ["0: 8,000 x 2", "1: 24,000 x 2"]
    assert starts("sounds")[0] == "0: 1 s at 8,000 Hz, 8,000 x 1"
    assert starts("clips") == ["0", "1"]
    strip = decoded((tmp_path / "out.png").read_bytes())[6:70, 6:646].astype(int)
    bars = [(frame[2].min(axis=1) > 200).sum() for frame in np.array_split(strip, 6, axis=1)]
    assert bars == sorted(set(bars))  # Each frame's bar is as long as the frame's number.
