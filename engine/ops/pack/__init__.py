"""Packing by length: `pack` on windows (`rows.py`) or indexed (`indexed.py`), and `bucket`."""
