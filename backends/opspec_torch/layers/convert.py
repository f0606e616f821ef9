"""Swaps a model's batch norm and activation pairs for `InPlaceABN`, and back."""

import warnings
from collections import Counter, defaultdict
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from opspec.adapter_kit import layers
from opspec_torch.layers import ABN, BatchNorm2d, InPlaceABN, InPlaceABNSync
from opspec_torch.layers.dataflow import Dataflow

Model = TypeVar("Model", bound=nn.Module)

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, BatchNorm2d)
# Their results are new tensors that their own backward does not read.
_FRESH = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


class FusedActivation(nn.Identity):
    """Holds the place of an activation that `users` layers now apply themselves."""

    def __init__(self, original: nn.Module, users: int) -> None:
        super().__init__()
        self.original, self.users = (original,), users  # in a tuple, it is not a submodule


def to_inplace_abn(model: Model) -> Model:
    """Fuse each batch norm with the `LeakyReLU` or `ELU` layer that it feeds. Returns `model`.

    Outputs change by rounding at most, and the state keys and `Parameter` objects stay. One
    warning names every batch norm that is left alone, with the reason.
    """
    flow = Dataflow(model)
    norms = {name: m for name, m in model.named_modules() if isinstance(m, _BatchNorm)}
    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    left, feeders = {}, defaultdict(list)
    for name, norm in norms.items():
        if reason := _wiring_obstacle(flow, name) or _state_obstacle(flow, name, norm, owners):
            left[name] = reason
        else:
            feeders[str(next(iter(flow.calls[name][0].users)).target)].append(name)
    replacements: dict[nn.Module, nn.Module] = {}
    for target, names in feeders.items():
        if len(flow.calls[target]) != sum(len(flow.calls[name]) for name in names):
            left |= dict.fromkeys(names, f"its activation, {target}, also serves other layers")
            continue
        activation = model.get_submodule(target)
        replacements[activation] = FusedActivation(activation, len(names)).train(model.training)
        for name in names:
            fused = replacements[norms[name]] = _fused(norms[name], activation)
            fused.inplace = all(_is_spare(flow, node) for node in flow.calls[name])
            vars(fused)["_origin"] = (type(norms[name]), replacements[activation])
    # Warn first: where warnings are errors, the model is then unchanged.
    if left:
        lines = "".join(
            f"\n  {name or 'the model'}: {left[name]}" for name in norms if name in left
        )
        message = f"to_inplace_abn left {len(left)} of {len(norms)} batch norms alone:{lines}"
        warnings.warn(message, stacklevel=2)
    for fused_layer in replacements.values():
        if isinstance(fused_layer, InPlaceABN) and fused_layer.weight is not None:
            with torch.no_grad():
                fused_layer.weight.sub_(fused_layer.eps).clamp_(min=0)
    _replace(model, replacements)
    return model


def _wiring_obstacle(flow: Dataflow, name: str) -> str | None:
    if not flow.calls[name]:
        for outer, error in flow.opaque.items():
            if not outer or name == outer or name.startswith(f"{outer}."):
                return (
                    f"torch.fx cannot follow the forward of {outer or 'the model'} ({error}); "
                    "convert the parts that it calls whole, one by one"
                )
        return "the model was not seen to call it as a layer"
    targets = set()
    for node in flow.calls[name]:
        if len(node.users) != 1:
            return "its output goes to more than an activation"
        (user,) = node.users
        activation = flow.layer(user)
        if isinstance(activation, nn.ReLU) or "relu" in (user.target, _function_name(user)):
            return "a ReLU follows it, and cannot be inverted"
        if activation is None or (found := _activation_of(activation)) is None:
            return "no LeakyReLU or ELU layer follows it"
        if not 0 < found[1] < float("inf"):
            return f"{activation} cannot be inverted"
        if _has_hooks(activation):
            return "its activation has hooks"
        if flow.may_change(user):
            return "the activation's output is later changed in place"
        targets.add(user.target)
    return "it feeds several activations" if len(targets) > 1 else None


def _function_name(node: Any) -> str:
    return str(getattr(node.target, "__name__", ""))


def _state_obstacle(flow: Dataflow, name: str, norm: _BatchNorm, owners: Counter[int]) -> Any:
    if type(norm) not in _NORMS:
        return f"{type(norm).__name__} may compute something else than batch norm"
    if _has_hooks(norm):
        return "it has hooks"
    if norm.weight is None:
        return None
    if owners[id(norm.weight)] > 1 or f"{name}.weight" in flow.read:
        return "its weight is also used elsewhere"
    if norm.weight.is_meta:
        return "its weight has no values yet"
    if low := int((~((norm.weight >= norm.eps) & (norm.weight > 0))).sum()):
        return f"{low} of its {norm.num_features} weights are below eps, or zero"
    return None


def _activation_of(layer: nn.Module) -> tuple[str, float] | None:
    if type(layer) is nn.LeakyReLU:
        return "leaky_relu", layer.negative_slope
    return ("elu", layer.alpha) if type(layer) is nn.ELU else None


def _has_hooks(layer: nn.Module) -> bool:
    hooks = (value for key, value in vars(layer).items() if key.endswith("_hooks"))
    return any(hooks) or "forward" in vars(layer)


def _is_spare(flow: Dataflow, node: Any) -> bool:
    """Whether nothing else can be holding the node's input."""
    source = node.all_input_nodes[0]
    layer = flow.layer(source)
    is_fresh = layer is not None and type(layer) in _FRESH and not _has_hooks(layer)
    return is_fresh and len(source.users) == 1


def _rebuilt(kind: Any, source: _NormBase, **options: Any) -> Any:
    """A layer of another kind on the very same parameters and buffers."""
    settings = (source.eps, source.momentum, source.affine, source.track_running_stats)
    layer = kind(source.num_features, *settings, **options)
    for key in _STATE:
        setattr(layer, key, getattr(source, key))
    return layer.train(source.training)


def _fused(norm: _BatchNorm, activation: nn.Module) -> InPlaceABN:
    options: dict[str, Any] = dict(
        zip(("activation", "activation_param"), _activation_of(activation) or (), strict=True)
    )
    if isinstance(norm, nn.SyncBatchNorm):
        options["group"] = norm.process_group
    fused: InPlaceABN = _rebuilt(
        InPlaceABNSync if "group" in options else InPlaceABN, norm, **options
    )
    return fused


def _replace(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for key, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, key, replacements[child])


def to_batch_norm(model: nn.Module, norm: type[nn.Module] = nn.BatchNorm2d) -> nn.Module:
    """Replace each `ABN`, `InPlaceABN` and `InPlaceABNSync` by stock layers. Returns the model.

    What `to_inplace_abn` fused returns to its old places. Any other layer becomes
    `Sequential(norm, activation)`, with `SyncBatchNorm` for a synchronised one.
    """
    found = {name: m for name, m in model.named_modules() if isinstance(m, ABN)}
    owners = Counter(id(p) for m in model.modules() for p in m.parameters(recurse=False))
    left = [
        name
        for name, layer in found.items()
        if type(layer) not in (ABN, InPlaceABN, InPlaceABNSync)
        or _has_hooks(layer)
        or owners[id(layer.weight)] > 1
    ]
    if left:
        names = ", ".join(name or "the model" for name in left)
        message = f"to_batch_norm left alone, for a subclass, hooks or a shared weight: {names}"
        warnings.warn(message, stacklevel=2)
    chosen = [layer for name, layer in found.items() if name not in left]
    claims = Counter(_old_place(layer) for layer in chosen)
    present = set(model.modules())
    replacements: dict[nn.Module, nn.Module] = {}
    for layer in chosen:
        stock, place = _unfused(layer, norm), _old_place(layer)
        if place is not None and place in present and claims[place] == place.users:
            replacements |= {layer: stock, place: place.original[0].train(layer.training)}
        else:
            replacements[layer] = nn.Sequential(stock, _stock_activation(layer))
            replacements[layer].train(layer.training)
    for layer in chosen:
        if isinstance(layer, InPlaceABN) and layer.weight is not None:
            with torch.no_grad():
                layer.weight.abs_().add_(layer.eps)
    _replace(model, replacements)
    return replacements.get(model, model)


def _old_place(layer: ABN) -> FusedActivation | None:
    """Where the layer's activation came from, if it is still the same one."""
    place: FusedActivation | None = getattr(layer, "_origin", (None, None))[1]
    current = (layer.activation, layer.activation_param)
    return place if place is not None and _activation_of(place.original[0]) == current else None


def _unfused(layer: ABN, norm: type[nn.Module]) -> Any:
    if isinstance(layer, InPlaceABNSync):
        return _rebuilt(nn.SyncBatchNorm, layer, process_group=layer.group)
    return _rebuilt(getattr(layer, "_origin", (norm,))[0], layer)


def _stock_activation(layer: ABN) -> nn.Module:
    name = layers.any_activation(layer.activation, layer.activation_param)
    if name in ("leaky_relu", "elu"):
        return (nn.ELU if name == "elu" else nn.LeakyReLU)(layer.activation_param or 0.0)
    return nn.ReLU() if name == "relu" else nn.Identity()
