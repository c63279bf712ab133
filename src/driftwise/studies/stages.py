"""Finding a model's stages, for the study of which weights to train."""

from torch import nn

from driftwise.errors import DriftwiseError

_FEWEST = 3


def find_stages(module: nn.Module, prefix: str = "") -> tuple[str, ...]:
    """The outermost row of three or more blocks that normalise, each as a value of the setting `layers`."""
    blocks = {name: child for name, child in module.named_children() if any(map(_normalises, _inside(child)))}
    if len(blocks) >= _FEWEST:
        return tuple(prefix + name for name in blocks)
    if blocks:
        name = max(blocks, key=lambda each: sum(weight.numel() for weight in blocks[each].parameters()))
        return find_stages(blocks[name], f"{prefix}{name}.")
    # A flat network: each normalisation layer ends a stage.
    stages, waiting = [], []
    for name, child in module.named_children():
        if any(True for _ in child.parameters()):
            waiting.append(prefix + name)
        if _normalises(child):
            stages.append(",".join(waiting))
            waiting = []
    if len(stages) < 2:
        raise DriftwiseError("Cannot tell this model's stages. List them as `stages` in a file given to --streams.")
    return tuple(stages)


def _inside(module: nn.Module) -> list[nn.Module]:
    return list(module.modules())[1:]


def _normalises(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, nn.Parameter) and weight.ndim == 1 and not isinstance(module, nn.PReLU)
