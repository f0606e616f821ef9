"""Modules with the signatures and state keys of the `inplace_abn` package."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase

from opspec.adapter_kit import layers
from opspec_torch.backend import checkpoints
from opspec_torch.layers import functions
from opspec_torch.layers.sync import Group, GroupHolder


class HSwish(nn.Module):
    """`x * clip(x + 3, 0, 6) / 6`. It keeps only its input for backward."""

    def forward(self, x: Tensor) -> Tensor:
        return functions.hswish(x)


def _normalise(layer: _NormBase, function: Any, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    arguments = (layer, functions.LIBRARY, function, x, *rest)
    return checkpoints.uninterrupted(layers.call_with_state, *arguments, **named)


class BatchNorm2d(nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on opspec's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        return _normalise(self, functions.batch_norm, input)


# Not a _BatchNorm, which `SyncBatchNorm.convert_sync_batchnorm` would strip of its activation.
class ABN(_NormBase):
    """Batch norm over axis 1, then `relu`, `leaky_relu`, `elu` or `identity`.

    `activation_param` is the slope of `leaky_relu` or the alpha of `elu`. The other arguments are
    those of `torch.nn.BatchNorm2d`. It runs torch's own ops, so whatever works on them works on it.
    """

    _check_activation = staticmethod(layers.any_activation)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = 0.01,
    ) -> None:
        self._check_activation(activation, activation_param)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.activation = activation
        self.activation_param = activation_param

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._check_activation(self.activation, self.activation_param)
            if self.momentum is None and torch.compiler.is_compiling() and x.numel():
                # A graph cannot read the count of batches as a number.
                return self._activate(_normalise(self, functions.stock_batch_norm, x))
        momentum, training = self._get_momentum_and_training()
        mean, variance = self._get_running_stats()
        state = (mean, variance, self.weight, self.bias)
        eps = 1e-300 if self.eps == 0 else float(self.eps)  # torch refuses 0
        return self._activate(functional.batch_norm(x, *state, training, momentum, eps))

    def _activate(self, y: Tensor) -> Tensor:
        given = self.activation_param
        parameter = 0.0 if given is None else float(given)
        return functions.activate(y, self.activation.lower(), parameter)

    # Subclasses that were written for the `inplace_abn` package call these two by name.
    def _get_momentum_and_training(self) -> tuple[float, bool]:
        """Counts the batch. Returns its weight in the statistics, and whether to use its own."""
        count, momentum = self.num_batches_tracked, self.momentum
        if count is not None and self.training and self.track_running_stats:
            count.add_(1)
            return 1 / float(count) if momentum is None else float(momentum), True
        return 0.0, self.training or self.running_mean is None

    def _get_running_stats(self) -> tuple[Tensor | None, Tensor | None]:
        if self.training and not self.track_running_stats:
            return None, None
        return self.running_mean, self.running_var

    def extra_repr(self) -> str:
        return layers.summary(self)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        # Releases of inplace_abn before 1.1 did not count batches, whatever version they record.
        if self.num_batches_tracked is not None:
            count = self.num_batches_tracked
            default = torch.tensor(0) if count.is_meta else count
            state_dict.setdefault(prefix + "num_batches_tracked", default)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)


class InPlaceABN(ABN):
    """`ABN` that overwrites its input and keeps only its output for backward.

    So that it can be inverted, the scale is `abs(weight) + eps` and `relu` is refused. With
    `inplace` set to False it leaves its input alone, and keeps just as little.
    """

    _check_activation = staticmethod(layers.invertible_activation)
    inplace = True

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(x, None)

    def _forward(self, x: Tensor, group: Group | None) -> Tensor:
        arguments = (x, self.activation, self.activation_param)
        return _normalise(self, functions.activated, *arguments, group=group, inplace=self.inplace)


class InPlaceABNSync(InPlaceABN):
    """`InPlaceABN` on the statistics of every process in `group`, by default all of them."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = 0.01,
        group: Group | None = None,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, activation, activation_param
        )
        self.set_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_holder" not in state:  # the `inplace_abn` package pickled it
            state = dict(state)
            # A number stood for a subgroup that the process was outside of.
            state["_holder"] = GroupHolder(None, is_lost=isinstance(state.pop("group", None), int))
        super().__setstate__(state)  # type: ignore[no-untyped-call]

    def set_group(self, group: Group | None) -> None:
        """Choose the processes to synchronise with, from the next forward call on."""
        self._holder = GroupHolder(group)

    @property
    def group(self) -> Group | None:
        return self._holder.group

    @group.setter
    def group(self, group: Group | None) -> None:
        self.set_group(group)

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(x, self._holder.partners() if self.training else None)
