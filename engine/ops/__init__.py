"""The operations of a pipeline. Each is an `Op`, in one file with the stage or the order that runs it."""
