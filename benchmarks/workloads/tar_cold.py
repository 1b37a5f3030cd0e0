"""JPEGs inside WebDataset's tar files, shuffled, from the disk."""

import io
import tarfile

import numpy as np

from workloads import _augment, _shards, jpeg

DIGITS = 4


def write(path, photos):
    offsets = []
    with tarfile.open(path, "w") as archive:
        for number, (image, label) in enumerate(photos):
            offsets.append(archive.offset + tarfile.BLOCKSIZE)
            for extension, data in ("jpg", image), ("cls", b"%0*d" % (DIGITS, label)):
                member = tarfile.TarInfo(f"{path.stem}-{number}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return offsets


workload = _shards.workload(".tar", write)


def labelled(sample):
    return {"image": sample["jpg"], "label": int(sample["cls"])}


@workload.headrace
def headrace(root):
    import headrace as hr
    from headrace import formats

    return _augment.augmented(hr.Pipeline(formats.Tar(root / "*.tar")).shuffle().map(labelled))


@workload.peer("dali")
def dali(root):
    from nvidia.dali import fn

    def read():
        return fn.readers.webdataset(paths=_shards.files(root), ext=["jpg", "cls"], **_shards.DALI_OPTIONS)

    for batch in jpeg.dali_recipe(read):  # DALI has no operator that reads a number from text.
        yield {**batch, "label": batch["label"].view(f"S{DIGITS}").astype(np.int64)}
