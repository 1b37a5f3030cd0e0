"""Objects in buckets and on web servers, through obstore. Formats reach them by way of `FileAccess`."""
