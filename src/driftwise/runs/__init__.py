"""What a run is, setting it up, its journal and its result files."""
