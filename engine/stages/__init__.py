"""The coroutines that a chunk passes through, and the steps that they hand to executors."""
