"""Sources: the files people already have, as indexed data sets."""

from headrace.formats.arrays import Arrays
from headrace.formats.files import Files
from headrace.formats.image_folder import ImageFolder
from headrace.formats.image_list import ImageList
from headrace.formats.source import Extent, Source

__all__ = ["Arrays", "Extent", "Files", "ImageFolder", "ImageList", "Source"]
