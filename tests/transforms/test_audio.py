"""DecodeAudio: whole files, spans, resampling, bad files and limits."""

import functools
import gc
import io
import sys

import numpy as np
import psutil
import pytest
from sounds import (
    av,
    by_ffmpeg,
    by_soundfile,
    copied,
    ffmpeg_decode,
    pieces,
    signal,
    soundfile,
    soxr,
    with_cover,
)

import headrace as hr
from headrace import formats
from headrace import transforms as T

STEREO, SPEECH = signal(4, 48000), signal(4, 16000, 1)
VBR = {"abr": "1", "b": "96000"}


def patched(file, at, data):
    return file[:at] + data + file[at + len(data) :]


def unsized(size):
    """A WAV as a program writes it to a pipe."""
    return patched(patched(by_soundfile(SPEECH, 16000), 4, size), 40, size)


BY_SNDFILE = {
    **{
        f"wav {depth}": functools.partial(by_soundfile, STEREO, 48000, "WAV", depth)
        for depth in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "IMA_ADPCM")
    },
    **{
        kind.lower(): functools.partial(by_soundfile, STEREO, 48000, kind)
        for kind in ("WAVEX", "RF64", "AIFF", "AU", "NIST", "FLAC")
    },
    "wav big-endian": lambda: by_soundfile(STEREO, 48000, endian="BIG"),
    "ffmpeg flac": lambda: by_ffmpeg(STEREO, 48000, "flac", "flac"),
}
BY_FFMPEG = {
    "ogg": lambda: by_soundfile(STEREO, 48000, "OGG"),
    "opus": lambda: by_soundfile(STEREO, 48000, "OGG", "OPUS"),
    "ffmpeg vorbis": lambda: by_ffmpeg(STEREO, 48000, "ogg", "vorbis"),
    "ffmpeg opus": lambda: by_ffmpeg(STEREO, 48000, "ogg", "libopus"),
    "ffmpeg opus for speech": lambda: by_ffmpeg(
        SPEECH, 16000, "ogg", "libopus", b="12000", application="voip"
    ),
    "wav of 64-bit integers": lambda: by_ffmpeg(STEREO, 48000, "wav", "pcm_s64le"),
    "flac in ogg": lambda: by_ffmpeg(STEREO, 48000, "ogg", "flac"),
    "mp3": lambda: by_soundfile(STEREO, 48000, "MP3"),
    "mp3 at 16 kHz": lambda: by_soundfile(SPEECH, 16000, "MP3"),
    "mp3 at 8 kb/s": lambda: by_ffmpeg(SPEECH, 16000, "mp3", "libmp3lame", b="8000"),
    "mp3 vbr": lambda: by_ffmpeg(STEREO, 48000, "mp3", "libmp3lame", **VBR),
    "mp3 vbr with no xing": lambda: by_ffmpeg(STEREO, 48000, "mp3", "libmp3lame", piped=True, **VBR),
    "mp3 with a cover": lambda: with_cover(by_soundfile(STEREO, 48000, "MP3")),
    "m4a": lambda: by_ffmpeg(STEREO, 48000, "ipod", "aac", b="48000"),
    "m4a with no noise bands": lambda: by_ffmpeg(STEREO, 48000, "ipod", "aac", aac_pns="0", aac_coder="fast"),
    "m4a in fragments": lambda: by_ffmpeg(SPEECH, 16000, "mp4", "aac", muxer={"frag_duration": "500000"}),
    "m4a in 5.1": lambda: by_ffmpeg(signal(2, 16000, 6), 16000, "ipod", "aac", aac_pns="0"),
    "m4a with an edit list": lambda: by_ffmpeg(SPEECH, 16000, "ipod", "aac", first=-20_100, aac_pns="0"),
    "mp2": lambda: by_ffmpeg(SPEECH, 16000, "mp2", "mp2", b="32000"),
    "avi": lambda: by_ffmpeg(SPEECH, 16000, "avi", "libmp3lame"),
    "mkv of 8 bits": lambda: by_ffmpeg(STEREO[:20_000], 8000, "matroska", "pcm_u8"),
    "alac": lambda: by_ffmpeg(SPEECH, 16000, "ipod", "alac"),
    "adts": lambda: by_ffmpeg(SPEECH, 16000, "adts", "aac", b="16000"),
    "adts with no noise bands": lambda: by_ffmpeg(SPEECH, 16000, "adts", "aac", aac_pns="0"),
    "mp4 video": lambda: by_ffmpeg(SPEECH, 44100, "mp4", "aac", picture=True),
    "mkv video": lambda: by_ffmpeg(SPEECH, 22050, "matroska", "aac", picture=True, aac_pns="0"),
    "webm opus": lambda: by_ffmpeg(STEREO, 48000, "webm", "libopus"),
}
KINDS = BY_SNDFILE | BY_FFMPEG


@functools.cache
def made(kind):
    return KINDS[kind]()


def decode(file, *arguments, **options):
    return T.DecodeAudio(*arguments, **options)({"audio": file})["audio"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_file_and_any_span_have_the_samples_of_a_plain_decode(kind, capfd):
    file = made(kind)
    if kind in BY_FFMPEG:
        expected = ffmpeg_decode(file)
    else:
        expected = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]
    whole = T.DecodeAudio()({"audio": file})
    assert whole["audio"].dtype == np.float32
    np.testing.assert_array_equal(whole["audio"], expected)
    rate, last = whole["audio_rate"], len(expected) - 3000
    for first in (0, 1, 1024, *np.random.default_rng(0).integers(0, last, 6), last - 1500, last):
        span = decode(file, seconds=3000 / rate, start=first / rate)
        np.testing.assert_allclose(span, expected[first : first + 3000], atol=1e-6, err_msg=str(first))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\0\xf0\xff\x7f", b"\0\0\0\x80"])
def test_a_streamed_wav_is_read_to_its_end(size):
    np.testing.assert_array_equal(decode(unsized(size)), decode(by_soundfile(SPEECH, 16000)))


def test_a_streamed_rf64_is_read_to_its_end():
    file = by_ffmpeg(SPEECH, 16000, "wav", "pcm_f32le", piped=True, muxer={"rf64": "always"})
    np.testing.assert_array_equal(decode(file), SPEECH)


def assert_spans_match_ffmpeg(file):
    expected, whole = ffmpeg_decode(file), T.DecodeAudio()({"audio": file})
    np.testing.assert_array_equal(whole["audio"], expected)
    rate = whole["audio_rate"]
    for first in len(expected) // 2, len(expected) - 3000:
        span = decode(file, seconds=3000 / rate, start=first / rate)
        np.testing.assert_allclose(span, expected[first : first + 3000], atol=1e-6)


@pytest.mark.parametrize(("kind", "error"), [("ogg", 1e-6), ("opus", 1e-3), ("ffmpeg opus", 1e-3)])
def test_ogg_files_agree_with_the_reference_decoders(kind, error):
    """The Opus standard does not ask for equal samples."""
    expected = soundfile.read(io.BytesIO(made(kind)), dtype="float32")[0]
    assert np.abs(decode(made(kind)) - expected).mean() < error


@pytest.mark.parametrize("count", [200, 8820, 16000, 24000])
@pytest.mark.parametrize(("codec", "error"), [("VORBIS", 1e-6), ("OPUS", 1e-3)])
def test_an_ogg_file_of_one_page_has_the_samples_that_it_states(codec, error, count):
    soundfile.write(file := io.BytesIO(), 0.3 * np.sin(np.arange(count) / 10), 48000, codec, format="OGG")
    expected = soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0]
    found = decode(file.getvalue())
    assert found.shape == (count, 1) and np.abs(found - expected).mean() < error


@pytest.mark.parametrize("codec", ["VORBIS", "OPUS"])
def test_surround_channels_have_the_order_of_wav(codec):
    centre = np.outer(0.3 * np.sin(np.arange(9600) / 10), np.arange(6) == 1)  # Ogg stores it second.
    soundfile.write(file := io.BytesIO(), centre, 48000, codec, format="OGG")
    assert decode(file.getvalue()).std(axis=0).argmax() == 2


CUT_OR_PIECE = "cut short, or is a piece of a longer recording.*re-encode a piece"


@pytest.mark.parametrize("kind", ["ffmpeg flac", "ogg", "ffmpeg opus"])
def test_the_pieces_that_ffmpeg_splits_a_file_into_are_refused_until_they_are_encoded(kind, tmp_path):
    for piece in pieces(made(kind), tmp_path):
        for start in 0, 3.5:
            with pytest.raises(hr.FormatError, match=CUT_OR_PIECE):
                decode(piece, seconds=0.1, start=start)
        samples = ffmpeg_decode(piece)
        np.testing.assert_allclose(decode(by_ffmpeg(samples, 48000, "flac", "flac")), samples, atol=1e-4)


@pytest.mark.parametrize("kind", ["ogg", "ffmpeg opus"])
@pytest.mark.parametrize(("lead", "stop"), [(0, 3), (0.3, 9)])
def test_an_ogg_that_was_trimmed_without_encoding_has_the_samples_of_a_plain_decode(kind, lead, stop):
    assert_spans_match_ffmpeg(copied(made(kind), 1, stop, lead))


@pytest.mark.parametrize(("start", "stop"), [(0, 3), (1, 3), (1, 9)])
def test_a_flac_that_was_trimmed_without_encoding_is_refused_unless_it_states_no_length(start, stop):
    file = copied(made("ffmpeg flac"), start, stop)
    with pytest.raises(hr.FormatError, match=CUT_OR_PIECE):
        decode(file, seconds=0.1, start=2)
    assert_spans_match_ffmpeg(patched(file, 22, bytes(4)))


def test_a_flac_that_ffmpeg_joined_is_read_past_the_length_that_it_states():
    file = made("ffmpeg flac")
    joined = file + file[file.index(b"\xff\xf8", 8192) :]
    np.testing.assert_array_equal(decode(joined), np.tile(decode(file), (2, 1)))


@pytest.mark.parametrize("kind", ["mp3 vbr", "mp3 at 8 kb/s"])
@pytest.mark.parametrize(("delay", "padding"), [(3567, 0), (4095, 4095), (1500, 3000)])
def test_an_mp3_whose_header_trims_several_frames(kind, delay, padding):
    file = made(kind)
    at = max(file.find(b"Info"), file.find(b"Xing")) + 141
    assert_spans_match_ffmpeg(patched(file, at, (delay << 12 | padding).to_bytes(3)))


@pytest.mark.parametrize("kind", ["ogg", "opus", "flac in ogg", "streamed flac", "trimmed flac"])
def test_damage_inside_a_file_never_makes_it_shorter(kind):
    flacs = {
        "streamed flac": lambda: patched(made("ffmpeg flac"), 22, bytes(4)),
        "trimmed flac": lambda: patched(copied(made("ffmpeg flac"), 2, 9), 22, bytes(4)),
    }
    file = (KINDS | flacs)[kind]()
    for at in np.linspace(9000, len(file) - 50, 12, dtype=int):
        with pytest.raises(hr.FormatError, match="damaged"):
            decode(patched(file, at, b"\x55" * 20))


@pytest.mark.parametrize("container", ["ogg", "webm"])
def test_a_late_span_of_opus_for_speech_is_exact(container):
    file = by_ffmpeg(signal(12, 16000, 1), 16000, container, "libopus", b="12000", application="voip")
    whole = decode(file)
    for start in range(5, 12):
        span = decode(file, seconds=0.9, start=start)
        np.testing.assert_array_equal(span, whole[start * 48000 :][:43200])


def test_a_streamed_flac_is_read_to_its_end():
    file = made("flac")
    np.testing.assert_array_equal(decode(patched(file, 22, bytes(4))), decode(file))


@pytest.mark.parametrize("kind", ["flac", "adts", "mp3 vbr with no xing"])
def test_tags_around_a_file_change_no_sample(kind):
    ape = b"" if kind == "flac" else b"APETAGEX" + np.random.default_rng(0).bytes(50_000)
    np.testing.assert_array_equal(decode(with_cover(made(kind) + ape)), decode(made(kind)))


@pytest.mark.parametrize(
    ("given", "rate"),
    [(44100, 16000), (48000, 16000), (8000, 44100), (22050, 24000), (96000, 8000), (11127, 16000)],
)
def test_a_resampled_span_is_that_of_the_whole_file(given, rate):
    samples = signal(2.0003, given)
    file, expected = by_soundfile(samples, given, subtype="FLOAT"), soxr.resample(samples, given, rate)
    np.testing.assert_array_equal(decode(file, rate), expected)
    for first in (0, 7, 333, 12_345, len(expected) - 2000):
        span = decode(file, rate, seconds=2000 / rate, start=first / rate)
        np.testing.assert_allclose(span, expected[first : first + 2000], atol=1e-5)


def test_channels_are_averaged_or_repeated():
    six = signal(0.1, 8000, 6)
    file = by_soundfile(six, 8000, subtype="FLOAT")
    np.testing.assert_allclose(decode(file, channels=1), six.mean(1, keepdims=True), atol=1e-7)
    mono = by_soundfile(six[:, :1], 8000, subtype="FLOAT")
    np.testing.assert_array_equal(decode(mono, channels=2), six[:, [0, 0]])
    with pytest.raises(hr.FormatError, match="6 channels cannot be made into 2"):
        decode(file, channels=2)


RAMP = by_soundfile(np.arange(1, 101, dtype=np.float32), 100, subtype="FLOAT")


def test_where_a_span_starts_and_how_it_is_padded():
    assert decode(RAMP, seconds=0.04, start="center").ravel().tolist() == [49, 50, 51, 52]
    assert decode(RAMP, seconds=0.04, start=0.98).ravel().tolist() == [99, 100, 0, 0]
    assert decode(RAMP, seconds=0.02, start=5).ravel().tolist() == [0, 0]
    assert decode(RAMP, start=0.97).ravel().tolist() == [98, 99, 100]
    for start in "random", "center":
        assert decode(RAMP, seconds=1.02, start=start).ravel().tolist() == [*range(1, 101), 0, 0]
    with pytest.raises(hr.FormatError, match="ends after 1 seconds"):
        decode(RAMP, start=1)


def test_each_sample_has_its_own_draw_whatever_the_workers():
    pipe = hr.Pipeline([{"audio": RAMP}] * 200, seed=3).map(T.DecodeAudio(100, seconds=0.91)).batch(50)

    def starts(pipe, **options):
        with pipe.open(**options) as run:
            return np.concatenate([batch["audio"][:, 0, 0] for batch in run]).tolist()

    assert set(first := starts(pipe, workers=0)) == set(range(1, 11))
    assert starts(pipe, workers=3) == first != starts(pipe.repeat(2), workers=0)[200:]
    assert "thread" in str(pipe.explain())


def test_with_no_rate_each_sample_tells_its_own():
    files = [by_soundfile(signal(0.1, rate), rate) for rate in (8000, 44100)]
    [batch] = (
        hr.Pipeline([{"speech": it} for it in files])
        .map(T.DecodeAudio(field="speech"))
        .bucket(10**5, field="speech")
    )
    assert batch["speech_rate"].tolist() == [44100, 8000]
    assert list(T.DecodeAudio(8000)({"audio": files[1]})) == ["audio"]
    for sample in files[0], (files[0], 3):
        with pytest.raises(ValueError, match="Give a rate"):
            T.DecodeAudio(field=0)(sample)
    assert T.DecodeAudio(8000)(files[1]).shape == (800, 2)


def test_whole_clips_go_into_buckets_by_length():
    lengths = [800, 4000, 900, 3900, 850]
    samples = [{"audio": by_soundfile(STEREO[:n], 8000, subtype="FLOAT"), "label": n} for n in lengths]
    batches = list(hr.Pipeline(samples).map(T.DecodeAudio(8000)).bucket(8000, field="audio"))
    assert sorted(batch["audio"].shape for batch in batches) == [(2, 4000, 2), (3, 900, 2)]
    for batch in batches:
        assert batch["lengths"].tolist() == batch["label"].tolist()
        for clip, length in zip(batch["audio"], batch["lengths"], strict=True):
            assert np.array_equal(clip[:length], STEREO[:length]) and not clip[length:].any()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_bucket_gives_a_mono_clip_no_silent_channel(on_error):
    samples = [{"audio": by_soundfile(clip, 8000)} for clip in (STEREO[:800], STEREO[:900, :1])]
    pipe = hr.Pipeline(samples).map(T.DecodeAudio(8000)).bucket(8000, field="audio")
    with pytest.raises(ValueError, match=r"\(1,\) in one item and \(2,\) in another.*channels=1"):
        list(pipe.open(on_error=on_error))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_refused_even_for_a_span_before_the_cut(kind, capfd):
    file = made(kind)
    for size in 5, 30, 61, len(file) // 2 + 1, len(file) - 401:
        with pytest.raises(hr.FormatError):
            decode(file[:size], seconds=0.1, start=0)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "kind", ["flac", "ffmpeg flac", "ogg", "ffmpeg vorbis", "ffmpeg opus", "flac in ogg"]
)
def test_a_file_that_is_cut_where_any_frame_or_page_starts_is_refused(kind):
    file = made(kind)
    with av.open(io.BytesIO(file)) as container:
        starts = {packet.pos for packet in container.demux() if packet.size}
    assert len(starts) > 2
    for at in sorted(starts)[1:]:
        with pytest.raises(hr.FormatError, match=CUT_OR_PIECE):
            decode(file[:at], seconds=0.01, start=0)


def test_a_file_that_is_cut_between_frames_is_refused_where_it_states_its_end():
    ogg, mp3, flac = made("ogg"), made("mp3 at 8 kb/s"), by_soundfile(np.zeros(50_000), 8000, "FLAC")
    for file in ogg[: ogg.rindex(b"OggS")], mp3[: -36 * 5], flac[: flac.rindex(b"\xff\xf8")], flac[:-1]:
        with pytest.raises(hr.FormatError, match="cut short"):
            decode(file, seconds=0.1, start=0)


BAD = {
    "the audio file is empty": lambda: b"",
    "has no samples": lambda: by_soundfile(STEREO[:0], 8000),
    "no audio of these types: WAV, FLAC": lambda: b"\x89PNG\r\n\x1a\n" + bytes(100),
    "starts with b'#EXTM3U": lambda: (
        b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ngood.wav\n#EXT-X-ENDLIST\n"
    ),
    "starts with b'ffconcat": lambda: b"ffconcat version 1.0\nfile good.wav\n",
    "no audio frames": lambda: with_cover(b"ffconcat version 1.0\nfile good.wav\n"),
    "type is CAF": lambda: by_soundfile(SPEECH, 16000, "CAF"),
    "chain of several": lambda: made("ogg") * 2,
    "frames break off": lambda: patched(made("mp3"), 9000, bytes(3000)),
    "changes its rate": lambda: made("adts") + by_ffmpeg(SPEECH[:9000], 8000, "adts", "aac"),
    "damaged or cut short": lambda: patched(made("flac"), 90_000, bytes(50)),
    "limits are 256 channels and 768,000 Hz": lambda: by_soundfile(SPEECH, 1_000_000),
    "over the limit of 24": lambda: by_soundfile(np.zeros(90_000), 1),
    "Decode a shorter span": lambda: by_soundfile(np.zeros(80_000), 1),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_file_is_a_sample_error_that_names_it(tmp_path, monkeypatch, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.wav").write_bytes(BAD[reason]())
    (tmp_path / "good.wav").write_bytes(made("wav PCM_16"))
    pipe = hr.Pipeline(formats.Files(tmp_path)).map(T.DecodeAudio(16000, field="data"))
    with pytest.raises(hr.SampleError, match=f"bad.wav.*{reason}") as caught:
        list(pipe)
    assert isinstance(caught.value.__cause__, hr.FormatError)
    with pipe.open(on_error="skip") as run:
        assert [sample["data"].shape for sample in run] == [(64000, 2)]


@pytest.mark.parametrize(
    "options",
    [
        {"rate": 0},
        {"rate": 44.1},
        {"channels": 0},
        {"seconds": 0},
        {"seconds": np.inf},
        {"start": "end"},
        {"start": -1},
    ],
    ids=str,
)
def test_bad_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        T.DecodeAudio(**options)


def test_eight_planar_channels():
    file = by_ffmpeg(signal(1, 16000, 8), 16000, "ipod", "aac")
    np.testing.assert_array_equal(decode(file), ffmpeg_decode(file))


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ImportError, match=r"headrace\[audio\]"):
        decode(RAMP)


@pytest.mark.parametrize("on_error", ["raise", "skip", "replace"])
def test_a_missing_library_is_no_bad_sample(monkeypatch, on_error):
    monkeypatch.setitem(sys.modules, "soxr", None)
    pipe = hr.Pipeline([{"audio": made("flac")}] * 2).map(T.DecodeAudio(8000)).batch(2)
    with pipe.open(on_error=on_error) as run, pytest.raises(ImportError, match=r"headrace\[audio\]"):
        list(run)
    assert run.errors == []


@pytest.mark.slow
def test_ten_thousand_clips_leak_no_memory_and_no_descriptor(tmp_path, caplog):
    caplog.set_level("ERROR", "headrace")  # pytest would keep each warning, and its error's file.
    short = signal(1.5, 8000, 1)
    files = {kind: by_soundfile(short, 8000, kind) for kind in ("WAV", "FLAC", "OGG", "MP3")}
    files |= {kind: by_ffmpeg(short, 8000, kind, "aac") for kind in ("adts", "mp4")}
    files["opus"] = by_soundfile(short, 8000, "OGG", "OPUS")
    files |= {f"cut {kind}": files[kind][:-900] for kind in ("FLAC", "mp4")}
    for name, file in files.items():
        (tmp_path / name).write_bytes(file)
    pipe = hr.Pipeline(formats.Files(tmp_path)).map(T.DecodeAudio(16000, 1, 0.25, field="data"))
    process, used = psutil.Process(), []
    gc.disable()  # A training loop may collect seldom, so reference cycles count as a leak.
    try:
        with pipe.repeat().open(workers=2, on_error="skip", max_errors=None) as run:
            for count in 4000, 10_000:
                for _ in range(count):
                    next(run)
                used.append((process.memory_info().rss, process.num_fds()))
    finally:
        gc.enable()
    (memory, descriptors), (later_memory, later_descriptors) = used
    assert later_memory - memory < 20 << 20 and later_descriptors <= descriptors + 2, used
