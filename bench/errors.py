class BenchError(Exception):
    """The benchmark cannot give a result, as opposed to a result that misses its target."""
