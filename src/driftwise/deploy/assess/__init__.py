"""Telling, without labels, whether adapting helps."""
