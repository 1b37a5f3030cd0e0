"""Random spans of FLAC files, as a speech or sound model is trained."""

import random

import numpy as np
from harness import CACHE, Data, Workload, published, warm

from workloads import _loaders, _photos

FILES, DISTINCT, CLASSES = 512, 64, 8
FILE_RATE, FILE_SECONDS = 44_100, 10
RATE, SECONDS, BATCH = 16_000, 4, 32
SPAN, LENGTH = SECONDS * FILE_RATE, FILE_SECONDS * FILE_RATE
GLIDE = 20  # Hz a second. A tone's pitch therefore tells its class and the span's start.


def pitch(label):
    return 300 + 400 * label


def build():
    """A rising tone under noise, louder on the left. Each file has several names."""
    root = CACHE / "data" / "audio-flac"
    if not root.exists():
        import soundfile

        rng, time = np.random.default_rng(0), np.arange(LENGTH)[:, None] / FILE_RATE
        with published(root) as folder:
            for index in range(FILES):
                label = index % CLASSES
                (path := folder / str(label) / f"{index:03}.flac").parent.mkdir(exist_ok=True)
                if index >= DISTINCT:
                    path.symlink_to(f"{index % DISTINCT:03}.flac")
                    continue
                tone = np.sin(2 * np.pi * (pitch(label) + GLIDE / 2 * time) * time) * [0.4, 0.2]
                soundfile.write(path, tone + rng.normal(0, 0.02, tone.shape), FILE_RATE)
    size = warm(root) / FILES
    return Data(root, f"Data: {FILES} **synthetic** FLAC files ({DISTINCT} distinct) of {size / 1e6:.1f} MB.")


def check(root, output):
    clips, labels = output["audio"], output["label"].ravel()
    assert clips.dtype == np.float32 and clips.shape[1:] == (RATE * SECONDS, 1), clips.shape
    # The mean of the channels is a sine of 0.3. FFmpeg's mix is louder by the root of 2.
    levels = np.sqrt(2 * np.square(clips).mean(axis=(1, 2)))
    assert np.allclose(levels, 0.3, atol=0.01) or np.allclose(levels, 0.3 * 2**0.5, atol=0.01), levels
    first_second = np.abs(np.fft.rfft(clips[:, :RATE, 0])).argmax(axis=1)
    starts = (first_second - pitch(labels)) / GLIDE - 0.5
    assert -0.5 < starts.min() < 1.5 and 4.5 < starts.max() < 6.5, "the spans' starts are not spread over 6 s"


workload = Workload(
    "10 s of stereo FLAC at 44.1 kHz: a random 4 s, as mono at 16 kHz. Batches of 32.", check, data=build
)


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats
    from headrace import transforms as T

    decode = T.DecodeAudio(RATE, channels=1, seconds=SECONDS)
    return hr.Pipeline(formats.AudioFolder(root)).shuffle().map(decode).batch(BATCH).repeat()


def load_with_soundfile(file):
    import soundfile
    import soxr

    path, label = file
    with soundfile.SoundFile(path) as sound:
        sound.seek(random.randint(0, sound.frames - SPAN))
        samples = sound.read(SPAN, "float32")
    mono = samples[:, 0] + samples[:, 1]  # `mean` takes ten times as long.
    mono *= 0.5
    return {"audio": soxr.resample(mono, FILE_RATE, RATE)[:, None], "label": label}


def fitted(samples):
    """FFmpeg's resampler may give a sample more or fewer."""
    return np.resize(samples, (RATE * SECONDS, 1))


def load_with_torchcodec(file):
    from torchcodec.decoders import AudioDecoder

    path, label = file
    decoder = AudioDecoder(path, sample_rate=RATE, num_channels=1)
    start = random.uniform(0, decoder.metadata.duration_seconds_from_header - SECONDS)
    samples = decoder.get_samples_played_in_range(start, start + SECONDS)
    return {"audio": fitted(samples.data.numpy()), "label": label}


def load_with_spdl(file):
    import spdl.io

    path, label = file
    start = random.uniform(0, FILE_SECONDS - SECONDS)
    span = start, start + SECONDS
    filters = spdl.io.get_audio_filter_desc(sample_rate=RATE, num_channels=1, timestamp=span)
    samples = spdl.io.to_numpy(spdl.io.load_audio(path, span, filter_desc=filters))
    return {"audio": fitted(samples), "label": label}


@workload.peer("torch")
def torch(root):
    return _loaders.torch_loader(load_with_soundfile, _photos.listing(root), BATCH, shuffle=True)


@workload.peer("torchcodec", environment="torch")
def torchcodec(root):
    return _loaders.torch_loader(load_with_torchcodec, _photos.listing(root), BATCH, shuffle=True)


@workload.peer("spdl")
def spdl(root):
    return _loaders.spdl_loader(load_with_spdl, _photos.listing(root), BATCH, shuffle=True, processes=False)


@workload.peer("spdl-soundfile", environment="spdl")
def spdl_soundfile(root):
    files = _photos.listing(root)
    return _loaders.spdl_loader(load_with_soundfile, files, BATCH, shuffle=True, processes=False)


@workload.limit
def limit(root):
    files = _loaders.endless(_photos.listing(root), shuffle=True)
    while True:
        yield _loaders.stack([load_with_soundfile(next(files)) for _ in range(BATCH)])
