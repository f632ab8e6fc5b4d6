"""verify, diff and digests; faults, signals and hostile files."""
