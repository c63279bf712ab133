"""The tables and figures of studies, sweeps and timings."""
