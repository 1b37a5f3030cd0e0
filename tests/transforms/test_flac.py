"""The FLAC kernel against libsndfile. `DecodeAudio` would hide a span that the kernel declines."""

import io

import numpy as np
import pytest
from sounds import by_ffmpeg, by_soundfile, ffmpeg_decode, signal, soundfile

from headrace.transforms.flac import Stream

RNG = np.random.default_rng(0)
TONES = signal(1, 44100)
SIGNALS = {
    "mono": TONES[:, :1],
    "independent": TONES,
    "nearly equal": TONES[:, :1] + TONES / 50,
    "quiet right": TONES[:, :1] * [1, 0.5] + TONES[:, 1:] * [0.01, 0],
    "quiet left": TONES[:, :1] * [0.5, 1] + TONES[:, 1:] * [0, 0.01],
    "six channels": signal(0.3, 44100, 6),
    "constant": np.full((9000, 2), -0.25),
    "full-scale noise": RNG.uniform(-1, 1, (9000, 2)),
    "wasted bits": np.round(TONES * 64) / 64,
    "clicks in silence": 0.99 * (RNG.random((20_000, 1)) < 0.001),
    "one sample": TONES[:1],
}


def assert_decodes(file, expected):
    stream = Stream(file)
    np.testing.assert_array_equal(stream.decode(0, stream.length), expected)
    for start in RNG.integers(0, stream.length, 8).tolist():
        stop = min(start + 5000, stream.length)
        np.testing.assert_array_equal(stream.decode(start, stop), expected[start:stop])


def plain(file):
    return soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0]


@pytest.mark.parametrize("name", SIGNALS)
def test_each_kind_of_subframe_at_each_depth(name):
    for depth in "PCM_S8", "PCM_16", "PCM_24":
        for level in 0, 0.6, 1:
            file = by_soundfile(SIGNALS[name], 44100, "FLAC", depth, compression_level=level)
            assert_decodes(file, plain(file))


@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (44100, {"compression_level": "12"}),
        (11025, {"frame_size": "16"}),
        (37000, {"frame_size": "192", "ch_mode": "left_side"}),
        (37010, {"frame_size": "1000", "ch_mode": "right_side"}),
        (96000, {"frame_size": "32768", "ch_mode": "mid_side", "lpc_type": "fixed"}),
    ],
)
def test_ffmpegs_block_sizes_rates_and_orders(rate, options):
    file = by_ffmpeg(TONES, rate, "flac", "flac", **options)
    assert_decodes(file, ffmpeg_decode(file))


def with_crc(bits, polynomial):
    """The bits, padded to bytes, and then their checksum."""
    bits += "0" * (-len(bits) % 8)
    width = polynomial.bit_length() - 1
    rest = int(bits, 2) << width
    while rest >> width:
        rest ^= polynomial << rest.bit_length() - width - 1
    return f"{bits}{rest:0{width}b}"


def test_residuals_that_are_stored_plainly():
    """Neither encoder writes these, so the frame is made by hand: 8 residuals of 5 bits, and 8 of none."""
    header = with_crc(f"{0xFFF86008000F:048b}", 0x107)
    residuals = "".join(f"{value & 31:05b}" for value in range(-16, 16, 4))
    frame = with_crc(f"{header}00010000000001111100101{residuals}111100000", 0x18005)
    info = bytes([0, 16, 0, 16, *[0] * 6]) + (8000 << 44 | 15 << 36 | 16).to_bytes(8) + bytes(16)
    file = b"fLaC\x80\0\0\x22" + info + int(frame, 2).to_bytes(len(frame) // 8)
    assert (plain(file)[:, 0] * 32768).tolist() == [*range(-16, 16, 4), *[0] * 8]
    assert_decodes(file, plain(file))


def test_a_damaged_frame_is_declined():
    file = by_soundfile(TONES[:3000], 44100, "FLAC", compression_level=0.3)
    first = file.index(b"\xff\xf8", 42)
    for at in [*range(first, first + 200), *RNG.integers(first, len(file), 1000).tolist()]:
        damaged = bytearray(file)
        damaged[at] ^= int(RNG.integers(1, 256))
        assert Stream(bytes(damaged)).decode(0, 3000) is None
        assert Stream(file[:at]).decode(2999, 3000) is None
