"""Running a step eagerly, compiled, or as a CUDA graph."""

from driftwise.core.execution.executor import Executor, captured, has_bfloat16

__all__ = ["Executor", "captured", "has_bfloat16"]
