"""The working copy of a user's model, and its normalisation layers."""
