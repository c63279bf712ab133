"""One loop that feeds a stream to an adapter; protocols, metrics and result files."""
