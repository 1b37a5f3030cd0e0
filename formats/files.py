"""Whole files, whatever is in them."""

from collections.abc import Iterable, Sequence

from headrace.formats.access import FileAccess, StorageOptions
from headrace.formats.columns import Columns
from headrace.formats.paths import FileSet, Path
from headrace.formats.source import Extent, Ids, Source


class Files(Source):
    """A sample for each file: `{"path": str, "data": bytes}`.

    `files` is a path, a glob, a folder or a list of them. Each is expanded in sorted order.
    """

    long_reads = True

    def __init__(self, files: Path | Iterable[Path], *, storage_options: StorageOptions = None) -> None:
        self._file_access = FileAccess(storage_options)
        self._files = FileSet(files, self._file_access)

    def __len__(self) -> int:
        # Counting the sizes finds them too, so that `locate` does no I/O here or in a pickled copy.
        return len(self._files.sizes)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        paths, sizes = self._files.paths.take(ids), self._files.sizes[ids].tolist()
        # A file that was missing has the size 0 too, and must not come out empty once it is there.
        return [Extent(path, 0, size or None) for path, size in zip(paths, sizes, strict=True)]

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        return {"path": self._files.paths.take(ids), "data": list(records)}

    def fingerprint(self) -> str:
        return self._files.fingerprint()

    def __repr__(self) -> str:
        return f"Files({self._files!r})"
