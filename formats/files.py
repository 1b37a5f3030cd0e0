"""Whole files, whatever is in them."""

from collections.abc import Iterable, Sequence

from headrace.formats.access import FileAccess, FileSet, FileStamps, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.paths import Path
from headrace.formats.source import Extent, Ids, Source, listed_stamps


class Files(Source):
    """A sample for each file: `{"path": str, "data": bytes}`. The path is absolute.

    Args:
        files: A path, a URL, a glob, a folder or a list of them. Each is expanded in sorted order.
        storage_options: Credentials and settings for URLs.

    Raises:
        FileNotFoundError: On first use, if an entry of `files` matches nothing.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("a.txt").write_text("hello")
        >>> formats.Files("*.txt")[0]
        {'path': '/.../a.txt', 'data': b'hello'}
    """

    stateless = immutable = fresh_columns = True
    long_reads = True

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        self._file_access = FileAccess(storage_options)
        self._files = FileSet(files, self._file_access)

    def __len__(self) -> int:
        # Measuring the files now means that `locate` does no I/O, here or in a pickled copy.
        return len(self._files.lengths)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        paths, lengths = self._files.paths.take(ids), self._files.lengths[ids].tolist()
        # A missing file is read whole if it appears later.
        return [Extent(path, 0, None if n < 0 else n) for path, n in zip(paths, lengths, strict=True)]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {"path": self._files.paths.take(ids), "data": list(records)}

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def _file_stamps(self) -> FileStamps:
        len(self)
        return listed_stamps(self, self._files.paths)

    def __repr__(self) -> str:
        return f"Files({self._files!r})"
