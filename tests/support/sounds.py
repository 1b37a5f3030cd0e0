"""Audio files for tests, from libsndfile's encoders and from FFmpeg's."""

import io
import tarfile

import numpy as np
import pytest

av, soundfile, soxr = map(pytest.importorskip, ("av", "soundfile", "soxr"))


def signal(seconds, rate, channels=2, seed=0):
    """A gliding tone under bursts of noise, so that no two spans are alike and bit rates vary."""
    rng, time = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    tone = np.sin(2 * np.pi * rng.uniform(150, 400, channels) * (time + np.sin(time * 3) / 9))
    noise = rng.uniform(-1, 1, tone.shape) * (np.sin(time * 7) < 0)
    return (0.4 * tone + 0.2 * noise).astype(np.float32)


def by_soundfile(samples, rate, format="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


class _Pipe(io.RawIOBase):
    """A muxer cannot go back to write the length into the header."""

    def __init__(self, file):
        self.write = file.write

    def writable(self):
        return True


def by_ffmpeg(samples, rate, format, codec, *, muxer=None, piped=False, picture=False, first=0, **options):
    """`options` are the encoder's. With `picture`, a video stream leads. The timestamps start at `first`."""
    file, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[samples.shape[1]]
    with av.open(_Pipe(file) if piped else file, "w", format, container_options=muxer) as container:
        if picture:
            video = container.add_stream("libx264", 10, width=64, height=48)
        stream = container.add_stream(codec, rate, {"strict": "-2", **options}, layout=layout)
        if picture:
            for number in range(len(samples) * 10 // rate):
                pixels = np.full((48, 64, 3), number * 8 % 256, np.uint8)
                container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
            container.mux(video.encode())
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.rate, frame.pts = rate, first
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def _copy(file, target, format, options=None, start=-1, stop=np.inf, shift=0):
    with av.open(io.BytesIO(file)) as given, av.open(target, "w", format, container_options=options) as made:
        stream = made.add_stream_from_template(given.streams.audio[0])
        for packet in given.demux(audio=0):
            if packet.size and start <= packet.pts * packet.time_base < stop:
                packet.pts = packet.dts = packet.pts - round(shift / packet.time_base)
                packet.stream = stream
                made.mux(packet)


def _format_of(file):
    return "flac" if file.startswith(b"fLaC") else "ogg"


def copied(file, start, stop, lead=0):
    """A FLAC or an Ogg file after `ffmpeg -ss start -to stop -c copy`, which begins `lead` seconds early."""
    _copy(file, made := io.BytesIO(), _format_of(file), None, start - lead, stop, start)
    return made.getvalue()


def pieces(file, folder):
    """The files that `ffmpeg -c copy -f segment` splits a FLAC or an Ogg file into."""
    _copy(file, f"{folder}/%d.{_format_of(file)}", "segment", {"segment_time": "1.5"})
    return [path.read_bytes() for path in sorted(folder.iterdir())]


def ffmpeg_decode(file):
    """A plain front-to-back decode."""
    with av.open(io.BytesIO(file)) as container:
        floats = av.AudioResampler("flt")
        frames = [each for frame in container.decode(audio=0) for each in floats.resample(frame)]
        return np.concatenate([frame.to_ndarray().reshape(frame.samples, -1) for frame in frames])


def with_cover(file, size=200_000):
    """Between an ID3v2 tag, whose picture is full of what looks like MP3 frames, and an ID3v1 tag."""
    picture = b"\0image/jpeg\0\x03\0\xff\xd8\xff\xe0" + b"\xff\xfb\x90\x00" * (size // 4)
    frame = b"APIC" + len(picture).to_bytes(4) + b"\0\0" + picture
    length = bytes(len(frame) >> shift & 0x7F for shift in (21, 14, 7, 0))
    return b"ID3\x03\0\0" + length + frame + file + b"TAG" + bytes(125)


def tar_of(path, members):
    with tarfile.open(path, "w") as archive:
        for name, file in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(file)
            archive.addfile(member, io.BytesIO(file))
    return path
