from headrace.formats.errors import Error, FormatError, SampleError

__all__ = ["Error", "FormatError", "SampleError"]
