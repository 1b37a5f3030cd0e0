"""Sources, which read common file formats as indexed data sets, and writers for three of those formats."""

from headrace.formats import image_layouts  # noqa: F401  # Importing it adds its formats to the command.
from headrace.formats.arrays import Arrays
from headrace.formats.arrow import Arrow
from headrace.formats.class_folders import AudioFolder, ImageFolder, VideoFolder
from headrace.formats.coco import Coco
from headrace.formats.datums.source import Datums
from headrace.formats.datums.writer import DatumWriter
from headrace.formats.description import Format
from headrace.formats.files import Files
from headrace.formats.fixed_length import Cifar10, Cifar100, FixedLength, Mnist
from headrace.formats.hdf5.source import HDF5
from headrace.formats.hdf5.writer import HDF5Writer
from headrace.formats.image_list import ImageList
from headrace.formats.json_lines import JsonLines
from headrace.formats.parquet import Parquet
from headrace.formats.source import Extent, Source
from headrace.formats.storage.blocks import Blocks
from headrace.formats.tar import Tar
from headrace.formats.text_lines import TextLines
from headrace.formats.tfrecord.examples import (
    Fixed,
    Raw,
    VarLen,
    encode_example,
    parse_example,
    parse_sequence_example,
)
from headrace.formats.tfrecord.source import TFRecord, TFRecordWriter
from headrace.formats.tokens import Tokens

__all__ = [
    "HDF5",
    "Arrays",
    "Arrow",
    "AudioFolder",
    "Blocks",
    "Cifar10",
    "Cifar100",
    "Coco",
    "DatumWriter",
    "Datums",
    "Extent",
    "Files",
    "Fixed",
    "FixedLength",
    "Format",
    "HDF5Writer",
    "ImageFolder",
    "ImageList",
    "JsonLines",
    "Mnist",
    "Parquet",
    "Raw",
    "Source",
    "TFRecord",
    "TFRecordWriter",
    "Tar",
    "TextLines",
    "Tokens",
    "VarLen",
    "VideoFolder",
    "encode_example",
    "parse_example",
    "parse_sequence_example",
]
