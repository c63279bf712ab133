"""Keep an image classifier accurate while its input drifts, without labels."""

__version__ = "0.1.0"
