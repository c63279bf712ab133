"""Tables and figures, derived from stored predictions alone."""
