"""Which fields a later step takes for images.

A torch tensor is channels first, and an array is not. So a step that turns tensors into arrays must know.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

from headrace.plan import recipe as r
from headrace.transforms import Apply, ChannelsFirst, DecodeImage
from headrace.transforms.transform import Transform


def image_fields(later: Sequence[r.Operation], beyond: Iterable[Hashable] = ()) -> dict[Hashable, bool]:
    """Each such field, and whether it can stay a tensor while that matters, seen by built-ins alone.

    `beyond` are those of the mix that these operations feed.
    """
    found = dict.fromkeys(beyond, False)
    for operation in reversed(later):
        match operation:
            case r.Map(ChannelsFirst(field=field)):  # The plan knows the layout from here on.
                found[field] = True
            case r.Map(Transform() as transform):
                found = dict.fromkeys(taken_by(transform), True) | found
            case r.Map(Apply(pil=True, field=field)):
                found = dict.fromkeys([*found, field], False)
            case r.Select(names):
                old = dict(names.items() if isinstance(names, Mapping) else enumerate(names))
                found = {old[name]: False for name in found if name in old}
            case r.Repeat() | r.Take() | r.Skip() | r.Prefetch() | r.Shuffle() | r.Shard():
                pass
            case _:
                found = dict.fromkeys(found, False)
    return found


def taken_by(transform: Transform) -> list[Hashable]:
    if isinstance(transform.field, Mapping):
        return [name for name, kind in transform.field.items() if kind in ("image", "mask")]
    return [] if isinstance(transform, DecodeImage) else [transform.field]
