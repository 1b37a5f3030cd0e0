"""Transforms that turn packed rows, or the batches of `bucket`, into a language model's inputs."""

from collections.abc import Hashable
from dataclasses import dataclass
from dataclasses import field as declare
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.transforms.fields import Fields
from headrace.transforms.random import Draws
from headrace.transforms.transform import Transform

IGNORED = -100  # The default `ignore_index` of torch's cross entropy.


def sets_loss(name: Hashable) -> bool:
    """Whether a field is named as labels or a mask. Without those, a model learns from the wrong tokens."""
    return isinstance(name, str) and (name == "labels" or name.endswith(("_mask", "_masks")))


@dataclass(frozen=True)
class _TokenTransform(Transform):
    field: Any = declare(default="input_ids", kw_only=True)
    needs_host = reads_mask = True

    @property
    def reads_images(self) -> list[Any]:
        return []

    def _segments(self, fields: Fields) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each token, whether it is real, and whether it is the first of a segment."""
        if "segment_ids" in fields:
            segments = np.asanyarray(fields["segment_ids"])
        elif "lengths" in fields:
            segments = np.arange(len(fields[self.field][0])) < np.asarray(fields["lengths"])[:, None]
        else:
            raise ValueError(
                f"{type(self).__name__} needs the segment_ids of pack, or the lengths of bucket, but the "
                f"fields are {list(fields)}"
            )
        real = segments != 0
        first = real.copy()
        first[..., 1:] &= segments[..., 1:] != segments[..., :-1]
        return real, first

    def _labels(self, fields: Fields, ignored: NDArray[np.bool_]) -> NDArray[np.int64]:
        labels = np.array(fields["labels" if "labels" in fields else self.field], np.int64)
        if labels.shape != ignored.shape:
            raise ValueError(
                f"{type(self).__name__} needs one label for each token, of shape {ignored.shape}, but the "
                f"shape is {labels.shape}"
            )
        labels[ignored] = IGNORED
        if fields.mask is not None:
            labels[fields.mask == 0] = IGNORED
        return labels


@dataclass(frozen=True)
class CausalLabels(_TokenTransform, pure=True):
    """Add int64 `labels`: the tokens, with -100 at padding and at each segment's first token.

    The labels are not shifted, since transformers' models shift them. If the rows have `labels` already, such
    as those that hide a prompt, they are used in place of the tokens. A row whose mask is False gets -100
    throughout.

    Args:
        field: The name of the tokens.

    Raises:
        ValueError: The rows come from neither `pack` nor `bucket`, or padding rows would be added after a
            function that follows this transform.

    Example:
        >>> documents = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
        >>> [row["labels"].tolist() for row in hr.Pipeline(documents).pack(6).map(T.CausalLabels())]
        [[-100, 6, 7, -100, 9, -100]]
    """

    def edit(self, fields: Fields, draws: Draws) -> None:
        real, first = self._segments(fields)
        fields["labels"] = self._labels(fields, first | ~real)


@dataclass(frozen=True)
class PaddingFree(_TokenTransform, pure=True):
    """Lay a batch's segments end to end with no padding, as the keywords of a transformers model.

    The tokens, `labels` and `position_ids` are int64 of shape `[1, total]`, and `seq_idx` is int32 of that
    shape. `cu_seq_lens_q` and `cu_seq_lens_k` are the segments' int32 bounds, and `max_length_q` and
    `max_length_k` are ints. The other packed fields are laid out like the tokens. Of the fields of `bucket`,
    only `token_type_ids` and those named `*_mask` or `*_masks` are. `segment_ids`, `lengths` and
    `attention_mask` are removed, and `use_cache` is False.

    Rows whose mask is False are left out. If all are so, they stay, with -100 for every label. A batch of
    empty items gets one token, also with no label. `num_items_in_batch` is None, or 1 in a batch with no
    label, whose loss is then 0 and not NaN.

    Args:
        field: The name of the tokens.

    Raises:
        ValueError: It is not given a batch of packed rows, or a batch of `bucket`.

    Example:
        >>> documents = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
        >>> [batch] = hr.Pipeline(documents).pack(4).batch(2).map(T.PaddingFree())
        >>> batch["input_ids"].tolist(), batch["position_ids"].tolist(), batch["cu_seq_lens_q"].tolist()
        ([[5, 6, 7, 8, 9]], [[0, 1, 2, 0, 1]], [0, 3, 5])
    """

    mixes_rows = True

    def edit(self, fields: Fields, draws: Draws) -> None:
        real, first = self._segments(fields)
        if fields.mask is not None and fields.mask.any():  # A model cannot take a batch with no token.
            real &= fields.mask.astype(bool)[..., None]
        fields["labels"] = self._labels(fields, first)
        for name in self._per_token(fields, real.shape):
            values = np.asarray(fields[name])[real]
            if not len(values):  # The items are all empty, so one token with no label stands for them.
                values = np.full((1, *values.shape[1:]), IGNORED if name == "labels" else 0, values.dtype)
            fields[name] = values[None]
        for name in {"segment_ids", "lengths", "attention_mask"}.intersection(fields):
            del fields[name]
        bounds = np.append(np.flatnonzero(first[real]), real.sum()) if real.any() else np.arange(2)
        sizes = np.diff(bounds)
        fields[self.field] = fields[self.field].astype(np.int64)
        fields["position_ids"] = (np.arange(bounds[-1]) - bounds[:-1].repeat(sizes))[None]
        fields["seq_idx"] = np.arange(len(sizes), dtype=np.int32).repeat(sizes)[None]
        for side in "qk":
            fields[f"cu_seq_lens_{side}"] = bounds.astype(np.int32)
            fields[f"max_length_{side}"] = int(sizes.max(initial=0))
        fields["use_cache"] = False  # With a cache, transformers lets tokens attend to earlier documents.
        # Given a count, transformers divides the summed loss by it, and takes no mean.
        fields["num_items_in_batch"] = 1 if (fields["labels"] == IGNORED).all() else None

    def _per_token(self, fields: Fields, shape: tuple[int, ...]) -> list[Hashable]:
        """A bucket's width varies, so names decide there: any array may have that width by chance."""
        shapes = {name: tuple(getattr(fields[name], "shape", ()))[: len(shape)] for name in fields}
        names = [name for name in fields if len(shapes[name]) == len(shape)]
        if "segment_ids" in fields:
            return [name for name in names if shapes[name] == shape]
        names = [name for name in names if name in (self.field, "token_type_ids") or sets_loss(name)]
        if odd := [name for name in names if shapes[name] != shape]:
            raise ValueError(
                f"PaddingFree needs a value of {odd[0]!r} for each token, of shape {shape}, but the shape "
                f"is {shapes[odd[0]]}. Rename the field, or leave it out with select."
            )
        return names
