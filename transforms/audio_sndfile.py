"""Reading a file in memory with libsndfile, without the GIL.

soundfile's own class reads bytes through Python callbacks, which take the GIL for each 8 KB and so stall the
other threads. This module calls soundfile's binding of the C API, with compiled callbacks.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from headrace.formats.errors import FormatError
from headrace.formats.native import callback, pointer
from headrace.transforms import media
from headrace.transforms.audio_framing import flac_length, is_spliced_flac

_ADDRESS, _SIZE, _POSITION = range(3)  # The fields of a cursor, which libsndfile hands to each callback.
_INT, _CURSOR = types.int64, types.CPointer(types.int64)
_CODEC_BITS, _MPEG_CODECS = 0xFFFF, (0x80, 0x81, 0x82)


@callback(_INT(_CURSOR))
def _size(cursor: Any) -> Any:
    return cursor[_SIZE]


@callback(_INT(_INT, types.intc, _CURSOR))
def _seek(offset: int, whence: int, cursor: Any) -> Any:
    cursor[_POSITION] = min(max(offset + (0, cursor[_POSITION], cursor[_SIZE])[whence], 0), cursor[_SIZE])
    return cursor[_POSITION]


@callback(_INT(types.CPointer(types.uint8), _INT, _CURSOR))
def _read(target: Any, count: int, cursor: Any) -> int:
    source = pointer(cursor[_ADDRESS] + cursor[_POSITION], np.uint8)
    count = max(min(count, cursor[_SIZE] - cursor[_POSITION]), 0)
    for at in range(count):
        target[at] = source[at]
    cursor[_POSITION] += count
    return count


@callback(_INT(_CURSOR))
def _tell(cursor: Any) -> Any:
    return cursor[_POSITION]


_CALLBACKS = {"get_filelen": _size, "seek": _seek, "read": _read, "tell": _tell}


class Sndfile:
    """A `Reader`, if `seeks_truly`. It must be closed."""

    def __init__(self, file: bytes) -> None:
        soundfile = media.library("soundfile", "audio")
        self._file, self._ffi, self._api = file, soundfile._ffi, soundfile._snd
        ffi, api = self._ffi, self._api
        callbacks = {name: ffi.cast("void *", function.address) for name, function in _CALLBACKS.items()}
        self._cursor = ffi.new("int64_t[]", [int(ffi.cast("intptr_t", ffi.from_buffer(file))), len(file), 0])
        self._info = info = ffi.new("SF_INFO *")
        self._sound = api.sf_open_virtual(
            ffi.new("SF_VIRTUAL_IO *", callbacks), api.SFM_READ, info, self._cursor
        )
        self.rate, self.channels, self.length = info.samplerate, info.channels, info.frames

    def seeks_truly(self) -> bool:
        """Whether libsndfile knows the codec and the length, which it only guesses for MP3 in a WAV."""
        if not self._sound or not self._info.seekable or self._info.format & _CODEC_BITS in _MPEG_CODECS:
            return False
        if not self._file.startswith(b"fLaC"):
            return True
        is_plain = flac_length(self._file) > 0 and not is_spliced_flac(self._file)
        return is_plain and self._seek_to(self.length - 1)  # This decodes the last frame, which a cut loses.

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        samples = np.empty((stop - start, self.channels), np.float32)
        target = self._ffi.from_buffer("float[]", samples)
        count = self._seek_to(start) and self._api.sf_readf_float(self._sound, target, len(samples))
        if self._api.sf_error(self._sound) or count != len(samples):
            raise FormatError(f"the file is damaged or cut short between the samples {start:,} and {stop:,}")
        return samples

    def _seek_to(self, sample: int) -> bool:
        return bool(self._api.sf_seek(self._sound, sample, 0) == sample)

    def close(self) -> None:
        if self._sound:
            self._api.sf_close(self._sound)
