"""Sources: the files people already have, as indexed data sets."""

from headrace.formats.source import Extent, Source

__all__ = ["Extent", "Source"]
