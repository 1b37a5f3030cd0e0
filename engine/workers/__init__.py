"""Executors: the places where steps run."""
