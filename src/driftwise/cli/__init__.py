"""The command line: parse, call the library, print."""

from driftwise.cli.app import main

__all__ = ["main"]
