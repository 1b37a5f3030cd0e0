"""Reading local files: extents, versions, compression and blocks. Formats use `FileAccess`."""
