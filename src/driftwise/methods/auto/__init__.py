"""`auto`, the default method. docs/auto.md explains it."""

from driftwise.methods.auto.method import Auto

__all__ = ["Auto"]
