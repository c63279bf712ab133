"""SGD and Adam, with all their state in buffers and a skip flag that stays on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from driftwise.core.execution.tracing import is_tracing
from driftwise.core.settings import TrainingSettings
from driftwise.core.state import Buffers, Stored
from driftwise.errors import DriftwiseError

_BETA1, _BETA2, _EPS = 0.9, 0.999, 1e-8
Gradients = Sequence[Tensor | None]


class Optimizer(nn.Module):
    """Equal to torch.optim's SGD or Adam on one group of parameters."""

    stored = Stored("first", "second", "steps")

    def __init__(self, parameters: Sequence[nn.Parameter], settings: TrainingSettings) -> None:
        super().__init__()
        self.trained: list[Tensor] = list(parameters)
        self.settings = settings
        self.first = Buffers(torch.zeros_like(parameter) for parameter in parameters)
        self.second = Buffers(torch.zeros_like(parameter) for parameter in parameters if settings.optimizer == "adam")
        self.steps: Tensor = nn.Buffer(torch.zeros((), dtype=torch.float32))

    def gradients(self, loss: Tensor, also: Sequence[Tensor] = ()) -> Gradients:
        if not loss.requires_grad:
            raise DriftwiseError(
                "No gradient reaches the layers that this method trains: they do not run, or run under no_grad. "
                "Name other `layers`, or use a method that trains nothing, such as auto."
            )
        return torch.autograd.grad(loss, [*self.trained, *also], allow_unused=True)

    def minimize(self, loss: Tensor, skip: Tensor | None = None, lr_scale: float = 1.0) -> None:
        """Take one step that lowers `loss`, unless the scalar `skip` is true."""
        self.step(self.gradients(loss), skip, lr_scale)

    def minimize_with(self, other: "Optimizer", loss: Tensor) -> None:
        """Step this optimizer and another from one backward pass."""
        gradients = self.gradients(loss, other.trained)
        self.step(gradients[: len(self.trained)])
        other.step(gradients[len(self.trained) :])

    @torch.no_grad()
    def step(self, gradients: Gradients, skip: Tensor | None = None, lr_scale: float = 1.0) -> None:
        """Apply `gradients`. Where the scalar `skip` is true nothing changes, not even the momentum."""
        self.steps.add_(1 if skip is None else ~skip)
        used = [index for index, gradient in enumerate(gradients) if gradient is not None]
        if not used:
            return
        parameters, first, second = (
            [tensors[index] for index in used] if tensors else []
            for tensors in (self.trained, list(self.first), list(self.second))
        )
        update = self._spelled_out if is_tracing() else self._fused
        present = [gradient for gradient in gradients if gradient is not None]
        update(parameters, present, first, second, self.settings.lr * lr_scale, skip)

    def clear(self, when: Tensor) -> None:
        """Forget the optimizer's history, if the scalar `when` is true."""
        for history in ([*self.first, *self.second], [self.steps]):
            torch._foreach_mul_(history, (~when).to(history[0].dtype))

    def _fused(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        first: list[Tensor],
        second: list[Tensor],
        lr: float,
        skip: Tensor | None,
    ) -> None:
        settings = self.settings
        # The fused kernels walk raw memory, so each gradient must be laid out like its parameter.
        gradients = [
            gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
            for parameter, gradient in zip(parameters, gradients, strict=True)
        ]
        found_inf = None if skip is None else skip.float()
        if settings.optimizer == "adam":
            torch._fused_adam_(
                parameters, gradients, first, second, [], [self.steps] * len(first), lr=lr, beta1=_BETA1, beta2=_BETA2,
                weight_decay=settings.weight_decay, eps=_EPS, amsgrad=False, maximize=False, found_inf=found_inf,
            )  # fmt: skip
        else:
            torch._fused_sgd_(
                parameters, gradients, first if settings.momentum else [], weight_decay=settings.weight_decay,
                momentum=settings.momentum, lr=lr, dampening=0.0, nesterov=settings.nesterov, maximize=False,
                is_first_step=False, found_inf=found_inf,
            )  # fmt: skip

    def _spelled_out(
        self,
        parameters: list[Tensor],
        gradients: list[Tensor],
        first: list[Tensor],
        second: list[Tensor],
        lr: float,
        skip: Tensor | None,
    ) -> None:
        """The same arithmetic for the compiler, which fuses it with its neighbours but cannot see into a kernel."""
        settings = self.settings

        def write(tensor: Tensor, value: Tensor) -> Tensor:
            tensor.copy_(value if skip is None else torch.where(skip, tensor, value))
            return value

        steps = self.steps.to(parameters[0].dtype)
        first_bias, second_bias = 1 - _BETA1**steps, 1 - _BETA2**steps
        for index, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            if settings.weight_decay:
                gradient = gradient + settings.weight_decay * parameter
            if settings.optimizer == "adam":
                mean = write(first[index], _BETA1 * first[index] + (1 - _BETA1) * gradient)
                square = write(second[index], _BETA2 * second[index] + (1 - _BETA2) * gradient.square())
                gradient = mean / first_bias / ((square / second_bias).sqrt() + _EPS)
            elif settings.momentum:
                velocity = write(first[index], settings.momentum * first[index] + gradient)
                gradient = gradient + settings.momentum * velocity if settings.nesterov else velocity
            write(parameter, parameter - lr * gradient)
