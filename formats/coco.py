"""COCO's annotation files: images with a box, a label and a mask for each object."""

import codecs
import glob
import os
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.formats import urls
from headrace.formats.access import FileAccess, FileStamps, StorageOptions, as_paths
from headrace.formats.coco_masks import masks_of, pycocotools
from headrace.formats.columns import Columns, Ints, field_names
from headrace.formats.description import Fields, Format, head_of, some
from headrace.formats.errors import Error, FormatError
from headrace.formats.image_headers import decoded_size
from headrace.formats.label_table import open_text
from headrace.formats.paths import PackedStrings, Path, digest, relative_names
from headrace.formats.source import Extent, Ids, Source, hold_files, sampled_sizes, stamps_with_table

_EXTRAS = ("image_id", "height", "width", "iscrowd", "area")
_NOT_COCO = (
    "It should be COCO's JSON for instances, with lists of images and annotations. Each annotation needs an "
    "image_id, a category_id and a bbox of x, y, width and height."
)
_BYTES_AT_ONCE = 1 << 20
_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
# Any of the lists may come first, and fill the head of the file. Each is told by a key of its first object.
_LISTS = re.compile(
    rb'"images"\s*:\s*\[\s*\{[^}]*"(file_name|coco_url)"'
    rb'|"annotations"\s*:\s*\[\s*\{[^}]*"(image_id|segmentation)"'
    rb'|"categories"\s*:\s*\[\s*\{[^}]*"(supercategory|synset)"'
)
_SECOND_OBJECT = re.compile(rb"\}[ \t\r]*\n\{")  # As in JSON Lines.


class _Listing(NamedTuple):
    """The annotations in arrays, which processes can share. The images are in the order of their ids."""

    folder: str
    names: PackedStrings
    image_ids: Ints | PackedStrings
    sizes: Ints  # Height and width, or 0 where the file has none.
    bounds: Ints  # Image i has the objects `order[bounds[i] : bounds[i + 1]]`.
    order: Ints
    boxes: NDArray[np.float32]
    labels: Ints
    iscrowd: Ints
    area: NDArray[np.float32]
    segmentations: PackedStrings  # As JSON. Only with `masks`.
    categories: dict[int, str]

    def objects(self, image: int) -> Ints:
        return self.order[self.bounds[image] : self.bounds[image + 1]]

    def digest(self) -> str:
        """A hash of all that the samples hold, apart from the images and their names."""
        ids = self.image_ids.blob if isinstance(self.image_ids, PackedStrings) else self.image_ids
        objects = self.boxes.ravel(), self.labels, self.iscrowd, self.area, self.segmentations.blob
        return digest(ids, self.sizes.ravel(), self.bounds, self.order, *objects)


class Coco(Source):
    """`{"image": bytes, "boxes": ..., "labels": ...}` for each image of a COCO annotation file.

    The boxes are float32 `(left, top, right, bottom)` in pixels, and the labels are int64 category ids. As in
    torchvision, the images come in the order of their ids, and those with no object are included.

    Args:
        annotations: The path or URL of the JSON file. It may be compressed.
        root: The folder that the images' names start at. By default it is looked for near `annotations`.
        masks: Whether to add `"masks"`: uint8, of shape (objects, height, width). It needs the extra `coco`.
        crowds: Whether to keep the objects that are marked `iscrowd`.
        extra: More fields: `"image_id"`, `"height"` and `"width"`; and `"iscrowd"` and `"area"`, which have
            a value for each object.
        apply_exif: Whether the annotations are for the images as their EXIF turns them. A pipeline
            refuses a `DecodeImage` with another setting.
        storage_options: Credentials and settings for URLs.

    Raises:
        ValueError: `extra` has an unknown name.
        ImportError: With `masks`, if pycocotools is not installed.
        FormatError: On first use, if the file is not COCO's JSON for instances. Also for each image
            that does not have the size that the file states.

    Example:
        >>> import json, pathlib
        >>> _ = pathlib.Path("pug.jpg").write_bytes(b"pixels")
        >>> images = [{"id": 1, "file_name": "pug.jpg"}]
        >>> objects = [{"image_id": 1, "category_id": 18, "bbox": [1, 2, 3, 4]}]
        >>> _ = pathlib.Path("dogs.json").write_text(json.dumps({"images": images, "annotations": objects}))
        >>> formats.Coco("dogs.json", ".")[0]
        {'image': b'pixels', 'boxes': array([[1., 2., 4., 6.]], dtype=float32), 'labels': array([18])}
    """

    stateless = immutable = fresh_columns = small_files = True

    def __init__(
        self,
        annotations: Path,
        root: Path | None = None,
        *,
        masks: bool = False,
        crowds: bool = True,
        extra: str | Iterable[str] | None = None,
        apply_exif: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._file_access = FileAccess(storage_options)
        self._file = self._file_access.name(annotations, "annotations")
        self._root = None if root is None else self._file_access.name(root, "root")
        self._masks, self._crowds, self.apply_exif = bool(masks), bool(crowds), bool(apply_exif)
        self._extra = field_names(extra or None, "extra") or []
        if unknown := [name for name in self._extra if name not in _EXTRAS]:
            raise ValueError(f"extra may name {', '.join(_EXTRAS)}, but not {unknown[0]!r}")
        if masks:
            pycocotools()

    @property
    def categories(self) -> dict[int, str]:
        """The name of each label."""
        return dict(self._listing.categories)

    def __len__(self) -> int:
        return len(self._listing.names)

    def locate(self, ids: Ids) -> Sequence[Extent]:
        return list(map(Extent, _paths(self._listing.folder, self._listing.names.take(ids))))

    def parse(self, records: Sequence[bytes], ids: Ids) -> Columns:
        listing = self._listing
        objects, sizes = list(map(listing.objects, ids.tolist())), listing.sizes[ids].tolist()
        for record, size in zip(records, sizes, strict=True):
            _check_size(size, decoded_size(record, self.apply_exif))
        columns: dict[str, Any] = {"image": list(records)}
        for name in ("boxes", "labels", *["masks"] * self._masks, *self._extra):
            if name == "masks":
                texts = map(listing.segmentations.take, objects)
                columns[name] = [masks_of(own, *size) for own, size in zip(texts, sizes, strict=True)]
            elif name == "image_id":
                found = listing.image_ids.take(ids)
                columns[name] = found if isinstance(found, list) else found.tolist()
            elif name in ("height", "width"):
                columns[name] = [size[name == "width"] for size in sizes]
            else:
                columns[name] = [getattr(listing, name)[own] for own in objects]
        return columns

    def weigh(self, ids: Ids) -> Ids | None:
        if not self._masks:
            return None
        bounds, pixels = self._listing.bounds, self._listing.sizes[ids].prod(axis=1)
        return np.asarray((bounds[ids + 1] - bounds[ids] + 1) * pixels)  # The file counts as one more mask.

    def fingerprint(self) -> str:
        names = relative_names(as_paths(self._listing.names, self._file_access))
        return digest(names, self._listing.digest().encode(), sampled_sizes(self))

    def _file_stamps(self) -> FileStamps:
        listing = self._listing
        contents = digest(listing.names.blob, listing.digest().encode())
        return stamps_with_table(self, _paths(listing.folder, listing.names), self._file, contents)

    def __repr__(self) -> str:
        options = ", masks=True" * self._masks + ", crowds=False" * (not self._crowds)
        options += ", apply_exif=True" * self.apply_exif
        return f"Coco({self._file!r}, {self._root!r}{options}{f', extra={self._extra}' * bool(self._extra)})"

    @cached_property
    def _listing(self) -> _Listing:
        import msgspec

        try:
            listing = self._list(*_parsed(self._read()))
        except (msgspec.DecodeError, UnicodeError, OverflowError, RecursionError) as error:
            raise FormatError(f"{self._file}: {urls.scrubbed(str(error))}. {_NOT_COCO}") from None
        hold_files(self, _paths(listing.folder, listing.names))
        return listing

    def _read(self) -> bytearray:
        text = bytearray()
        with open_text(self._file_access, self._file) as file:
            while block := file.buffer.read(_BYTES_AT_ONCE):  # One large copy would hold the GIL.
                text += block if text else block.removeprefix(codecs.BOM_UTF8)
        return text

    def _list(self, listed: Iterable[Any], annotations: Iterable[Any], categories: Iterable[Any]) -> _Listing:
        images = list(listed)
        numbered = all(isinstance(image.id, int) for image in images)
        images.sort(key=lambda image: image.id if numbered else str(image.id))
        if not images:
            raise FormatError(f"{self._file}: it lists no images.")
        places: dict[str, int] = {}  # By text, since some tools write an id as 7 here and as "7" there.
        for place, image in enumerate(images):
            if places.setdefault(str(image.id), place) != place:
                raise FormatError(f"{self._file}: two images have the id {image.id!r}. Renumber them.")
        owners, labels, crowds, numbers = array("l"), array("l"), array("l"), array("f")

        def segmentations() -> Iterator[str]:
            for found in annotations:
                owners.append(places.get(str(found.image_id), -1))
                labels.append(found.category_id)
                crowds.append(bool(found.iscrowd))
                numbers.extend(
                    (*found.bbox, found.bbox[2] * found.bbox[3] if found.area is None else found.area)
                )
                if self._masks:
                    yield str(found.segmentation, "utf-8")

        texts = PackedStrings(segmentations())
        owner, iscrowd, table = np.array(owners), np.array(crowds), np.array(numbers).reshape(-1, 5)
        if len(owner) and owner.max() < 0:
            raise FormatError(f"{self._file}: no annotation's image_id is the id of one of its images.")
        if len(bad := np.flatnonzero(~np.isfinite(table).all(axis=1))):
            raise FormatError(f"{self._file}: annotations[{bad[0]}]: its bbox or its area is not finite.")
        kept = np.flatnonzero((owner >= 0) & (self._crowds | (iscrowd == 0)))
        order = kept[owner[kept].argsort(kind="stable")]
        names = PackedStrings(map(self._name_of, images))
        return _Listing(
            folder=os.path.join(self._root or self._find_root(names), ""),
            names=names,
            image_ids=np.array([it.id for it in images], np.int64) if numbered else PackedStrings(places),
            sizes=np.array([(image.height or 0, image.width or 0) for image in images], np.int64),
            bounds=owner[order].searchsorted(np.arange(len(images) + 1)),
            order=order,
            boxes=np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]),  # In float32, as torchvision adds.
            labels=np.array(labels),
            iscrowd=iscrowd,
            area=table[:, 4].copy(),
            segmentations=texts,
            categories={it.id: str(it.id if it.name is None else it.name) for it in categories},
        )

    def _name_of(self, image: Any) -> str:
        # LVIS has only COCO's addresses, which end in the split's folder and the file's name.
        name: str = image.file_name or "/".join((image.coco_url or "").split("/")[-2:])
        if not name or "\0" in name:
            raise FormatError(f"{self._file}: the image with the id {image.id!r} has no usable file_name.")
        if not urls.ANY_SCHEME.match(name):
            return name.replace("\\", "/").removeprefix("./")  # Tools on Windows write backslashes.
        try:
            return self._file_access.name(name, "an image")
        except ValueError as error:
            raise FormatError(f"{self._file}: {error}") from None

    def _find_root(self, names: PackedStrings) -> str:
        """The one usual place that has the images, as `../val2017` does for `instances_val2017.json`."""
        folder, name = os.path.split(self._file)
        split = name.partition(".")[0].rpartition("_")[2]
        probes = [names[at] for at in (0, len(names) // 2, len(names) - 1)]
        if all(probe.startswith(("/", *urls.SCHEMES)) for probe in probes):
            return folder
        is_top = urls.is_url(folder) and not urls.split(folder)[1]
        places = {
            os.path.join(top, below, "")
            for top in (folder, folder if is_top else os.path.dirname(folder))
            for below in ("", "images", "data", split, f"images/{split}")
        }
        found = [it for it in sorted(places) if any(map(self._file_access.is_file, _paths(it, probes)))]
        if len({self._file_access.identity(place) for place in found}) != 1:
            problem = f"its images are in {' and '.join(found)}" if found else f"{probes[0]!r} was not found"
            raise FormatError(f"{self._file}: {problem}. Name the images' folder with root=.")
        return found[0]


def _paths(folder: str, names: Iterable[str]) -> Iterator[str]:
    return (urls.resolve(folder, name) for name in names)


def _parsed(text: bytearray) -> list[Iterable[Any]]:
    """The images, the annotations and the categories. A number may be written as a string."""
    import msgspec

    from headrace.formats.json_lists import JsonLists  # Importing it loads Numba.

    class Image(msgspec.Struct, gc=False):
        id: int | str
        file_name: str | None = None
        coco_url: str | None = None
        height: int | None = None
        width: int | None = None

    class Category(msgspec.Struct):
        id: int
        name: Any = None

    class Annotation(msgspec.Struct, gc=False):
        image_id: int | str
        category_id: int
        bbox: tuple[float, float, float, float]
        iscrowd: bool | float | None = None
        area: float | None = None
        segmentation: msgspec.Raw = msgspec.Raw(b"null")

    class Outline(msgspec.Struct):
        images: list[int]
        annotations: list[int] | None = None
        categories: list[int] | None = None

    lists = JsonLists(text)
    outline = lists.outline(msgspec.json.Decoder(Outline).decode)

    def items(name: str, kind: Any) -> Iterable[Any]:
        found = getattr(outline, name)
        return lists.items(found[0], name, msgspec.json.Decoder(kind, strict=False).decode) if found else ()

    return [items("images", Image), items("annotations", Annotation), items("categories", Category)]


def _check_size(stated: Sequence[int], stored: Sequence[int] | None) -> None:
    """Boxes are in the pixels of the size that the file states, so the image must have that size."""
    if not (stored and all(stated) and all(stored)) or list(stated) == list(stored):
        return
    turned = list(stated) == list(stored[::-1])
    raise FormatError(
        f"it is {stored[1]} by {stored[0]}, but its annotations are for {stated[1]} by {stated[0]}."
        + " Give Coco and DecodeImage apply_exif=True if they follow its EXIF, or else False." * turned
    )


def _flag(text: str) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[text.lower()]


class CocoFormat(Format):
    """It counts as text, so that annotations beside a folder's images stay a stray file."""

    name, priority, plain_text, takes_root = "coco", -2, True, True
    image_field, label_field = "image", "labels"
    settings = {"masks": _flag, "crowds": _flag}  # noqa: RUF012

    @classmethod
    def recognises(cls, path: str, head: bytes, inflated: bool) -> bool:
        return bool(_START.match(head) and _LISTS.search(head) and not _SECOND_OBJECT.search(head))

    @classmethod
    def takes_whole(cls, path: str, named: bool) -> bool:
        return named and bool(urls.ANY_SCHEME.match(path))

    @classmethod
    def takes_over(cls, paths: list[str], found: Format) -> list[str] | None:
        """Point out the annotations of a folder that is read as plain images."""
        if found.name in ("images", "folder") and len(paths) == 1:
            top = glob.escape(paths[0])
            near = glob.glob(f"{top}/*.json") + glob.glob(f"{top}/annotations/*.json")
            files = [
                it for it in sorted(near) if os.path.isfile(it) and cls.recognises(it, head_of(it), False)
            ]
            if files:
                found.notes.append(f"to read COCO's annotations, name their file: {some(files)}")
        return None

    def open(self) -> Source:
        try:
            self._coco = Coco(self._only(self.files), self.root, extra=_EXTRAS, **self.chosen)
        except ValueError as error:
            raise Error(str(error)) from None
        len(self._coco)  # Read the file now, so that its faults are not blamed on its first samples.
        self.box_labels = self._coco.categories
        return self._coco

    def verify(self, fields: Fields, decode: Callable[[bytes], Any]) -> None:
        """Reading compares the size in the header, and this the decoded size."""
        _check_size((fields["height"], fields["width"]), decode(fields["image"]).shape[:2])

    def all_labels(self) -> Iterable[Any]:
        """One for each object."""
        listing = self._coco._listing
        return (listing.categories.get(label, label) for label in listing.labels[listing.order].tolist())

    def for_training(self) -> tuple[Source, str | None]:
        return self.source, None
