"""What the formats of many records to a file share: indexes, inflation and reading."""
