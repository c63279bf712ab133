"""What an adapter changes in the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from driftwise.core.model.network import Network


@dataclass(frozen=True)
class Description:
    """The layers whose statistics adapt, and the parameters that are trained."""

    method: str
    statistics_layers: tuple[str, ...]
    trained_layers: tuple[str, ...]
    trained_parameters: int
    total_parameters: int
    stages: tuple[str, ...] = ()
    """Those of `auto` that the model and the source data allow. They are known once it has seen an image."""

    @classmethod
    def of(cls, method: str, predictor: Network, networks: Iterable[Network]) -> Self:
        trained = {name: p.numel() for net in networks for name, p in net.model.named_parameters() if p.requires_grad}
        return cls(
            method,
            tuple(predictor.patched_layers),
            tuple(dict.fromkeys(name.rpartition(".")[0] for name in trained)),
            sum(trained.values()),
            sum(parameter.numel() for parameter in predictor.model.parameters()),
        )

    def __str__(self) -> str:
        stages = f" Its stages are: {'; '.join(self.stages)}." if self.stages else ""
        if not self.total_parameters:
            return f"{self.method} sees none of the model's layers.{stages}"
        return (
            f"{self.method} adapts the statistics of {len(self.statistics_layers)} layers, and trains "
            f"{self.trained_parameters:,} of {self.total_parameters:,} parameters in {len(self.trained_layers)} layers."
        ) + stages
