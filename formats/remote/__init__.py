"""Objects in buckets and on web servers, through obstore and aiohttp. Formats use `FileAccess`."""
