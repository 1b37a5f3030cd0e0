"""Audio and video from each kind of source, with no function of the user's."""

import numpy as np
import pytest
from command import PIXELS, encoded, put
from sounds import by_ffmpeg, by_soundfile, signal, tar_of, with_cover
from videos import plain_decode, video

import headrace as hr
from headrace import formats
from headrace import transforms as T

SAMPLES = signal(0.5, 16000, 1)
SOUNDS = {
    "flac": by_soundfile(SAMPLES, 16000, "FLAC"),
    "m4a": by_ffmpeg(SAMPLES, 16000, "mp4", "aac"),
    "mp3": with_cover(by_soundfile(SAMPLES, 16000, "MP3"), 2000),
    "mp4": by_ffmpeg(SAMPLES, 16000, "mp4", "aac", picture=True),
    "opus": by_soundfile(SAMPLES, 16000, "OGG", "OPUS"),
    "wav": by_soundfile(SAMPLES, 16000),
}
VIDEOS = {"mkv": video("h264", "matroska", count=6), "mp4": video(count=6)}
MEDIA = {"audio": SOUNDS, "video": VIDEOS}
FOLDERS = {"audio": formats.AudioFolder, "video": formats.VideoFolder}


def in_files(root, medium):
    for suffix, file in MEDIA[medium].items():
        put(root / f"a.{suffix}", file)
    return formats.Files(root), "data"


def in_classes(root, medium):
    for number, (suffix, file) in enumerate(MEDIA[medium].items()):
        put(root / suffix / ("a" if number % 2 == 0 else f"a.{suffix.upper()}"), file)
        put(root / suffix / "a.txt", b"a transcript")
    return FOLDERS[medium](root), medium


def in_a_tar(root, medium):
    members = {}
    for suffix, file in MEDIA[medium].items():
        members |= {f"{suffix}.{suffix}": file, f"{suffix}.cls": b"1"}
    return formats.Tar(tar_of(root / "shard.tar", members), fields=[medium, "label"]), medium


def in_parquet(root, medium):
    pa, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    first, *rest = MEDIA[medium].values()
    structs = [{"bytes": None, "path": str(put(root / "beside", first))}]
    structs += [{"bytes": file, "path": "name"} for file in rest]
    parquet.write_table(pa.table({medium: structs}), root / "rows.parquet")
    return formats.Parquet(root / "rows.parquet"), medium


LAYOUTS = [in_files, in_classes, in_a_tar, in_parquet]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_audio_of_mixed_types_makes_one_batch(tmp_path, layout):
    source, field = layout(tmp_path, "audio")
    [batch] = hr.Pipeline(source).map(T.DecodeAudio(16000, 1, 0.25, 0, field=field)).batch(10)
    assert batch[field].shape == (len(SOUNDS), 4000, 1)
    np.testing.assert_allclose(batch[field][[0, -1]], [SAMPLES[:4000]] * 2, atol=1e-4)
    assert all(np.corrcoef(clip[:, 0], SAMPLES[:4000, 0])[0, 1] > 0.95 for clip in batch[field])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_video_of_mixed_types_makes_one_batch(tmp_path, layout):
    source, field = layout(tmp_path, "video")
    [batch] = hr.Pipeline(source).map(T.DecodeVideo(6, field=field)).batch(10)
    np.testing.assert_array_equal(batch[field], [plain_decode(file) for file in VIDEOS.values()])


def test_a_folder_has_classes_and_warns_of_the_media_that_it_passes_over(tmp_path, caplog):
    files = {
        "b/1.wav": SOUNDS["wav"],
        "b/1.mp4": SOUNDS["mp4"],
        "a/1.mp4": b"",
        "a/1.png": encoded(PIXELS[0]),
    }
    for name, file in files.items():
        put(tmp_path / name, file)
    videos = formats.VideoFolder(tmp_path)
    assert (videos.classes, [it["label"] for it in videos]) == (["a", "b"], [0, 1])
    assert "1 audio file(s), such as 'b/1.wav'" in caplog.text and "1 image file(s)" in caplog.text
    assert len(formats.ImageFolder(tmp_path)) == 1 and "2 video file(s)" in caplog.text
    assert len(formats.AudioFolder(tmp_path)) == 3
    assert list(formats.AudioFolder(tmp_path, extensions=["wav"])) == [{"audio": SOUNDS["wav"], "label": 1}]


def test_a_type_that_is_not_decoded_is_listed_and_an_unknown_one_is_refused(tmp_path):
    put(tmp_path / "a/voice", b"#!AMR\n" + bytes(100))
    with pytest.raises(hr.SampleError, match=r"a/voice.*type is AMR"):
        list(hr.Pipeline(formats.AudioFolder(tmp_path)).map(T.DecodeAudio()))
    put(tmp_path / "a/voice.pcm", bytes(100))
    with pytest.raises(hr.FormatError, match=r"may hold audio files: 'a/voice\.pcm'"):
        len(formats.AudioFolder(tmp_path))
