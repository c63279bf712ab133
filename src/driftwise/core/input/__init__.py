"""Batches and source data, as callers give them."""
