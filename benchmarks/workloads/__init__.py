"""A file for each workload. Those that start with an underscore hold what several share."""
