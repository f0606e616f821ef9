"""Check from a test that a user's own `Module` trains the same eagerly and as a graph."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch.utils import _pytree as pytree

from opspec.adapter_kit import equivalence
from opspec.adapter_kit.equivalence import Agreement, Arrays, Kind, Label, Seen, labelled
from opspec.errors import unknown_name
from opspec_torch.backend import graphs
from opspec_torch.backend.base import Backend


def assert_modes_agree(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Callable[[Any, Any], torch.Tensor],
    batches: Iterable[Any],
    *,
    mode: str = "aot_eager",
) -> Agreement:
    """Train copies of `model` eagerly and in `mode`, one step for each `(inputs, target)` batch.

    Compares the outputs, `loss(outputs, target)`, buffers, gradients and updated parameters at each
    step, and then eval mode. Raises `AssertionError`, naming the first layer, at a difference that
    is not rounding or at a NaN. The model, the optimiser and the random state stay as they were.
    """
    __tracebackhide__ = True
    if mode not in graphs.MODES:
        raise ValueError(unknown_name("mode", mode, graphs.MODES))
    optimised = {id(p) for group in optimizer.param_groups for p in group["params"]}
    if not any(id(p) in optimised and p.requires_grad for p in model.parameters()):
        raise ValueError("the optimizer holds no trainable parameter of this model")

    def make(graph: bool, dtype: str | None, watched: bool) -> _Replica:
        return _Replica((model, optimizer, loss), mode if graph else None, dtype, watched)

    # Inductor otherwise draws its own random numbers, and dropout could not agree.
    same_random = torch._inductor.config.patch(fallback_random=True)
    with torch.random.fork_rng(range(torch.cuda.device_count())), same_random:
        return equivalence.assert_agreement(make, batches, "eager", mode)


class _Entry(torch.nn.Module):
    """Calls the model. Also returns the watched layers' outputs, and whether it was traced."""

    def __init__(self, model: torch.nn.Module, watched: bool) -> None:
        super().__init__()
        self.model = model
        seen: Seen[torch.Tensor] = {}
        # A function, as export refuses tensors that appear in an attribute.
        self.layer_outputs: Callable[[], Seen[torch.Tensor]] = lambda: seen

        def note(name: str, module: object, inputs: object, output: object) -> None:
            equivalence.note_call(seen, name, [tensor.clone() for tensor in _tensors(output)])

        for name, module in model.named_modules():
            if watched and name:
                module.register_forward_hook(partial(note, name))

    def forward(self, inputs: Any) -> tuple[Any, Seen[torch.Tensor], bool]:
        args, kwargs = equivalence.split_inputs(inputs)
        outputs = self.model(*args, **kwargs)
        seen = dict(self.layer_outputs())
        self.layer_outputs().clear()
        return outputs, seen, torch.compiler.is_compiling()


class _Replica(equivalence.Replica):
    def __init__(self, user: Any, mode: str | None, dtype: str | None, watched: bool) -> None:
        # Computed attributes, such as a normalised weight, cannot be deep-copied.
        attributes = (x for module in user[0].modules() for x in vars(module).values())
        memo = {id(x): x.detach().clone() for x in _tensors([*attributes]) if not x.is_leaf}
        self.model, self.optimizer, self.loss_of = copy.deepcopy(user, memo)
        self.mode, self.dtype = mode, dtype and getattr(torch, dtype)
        for module in (self.model, self.loss_of):
            if dtype and isinstance(module, torch.nn.Module):
                module.to(self.dtype)
        if not self.model.training:
            self.model.train()
        self.entry = _Entry(self.model, watched)
        self.graphs: dict[str, Callable[..., Any]] = {}

    def forward(self, batch: Any, seed: int, training: bool) -> Arrays:
        inputs, target = pytree.tree_map_only(torch.Tensor, self._copy, tuple(batch))
        if not training:
            self.model.eval()
        with torch.set_grad_enabled(training), self._default_dtype():
            run = self._graph(inputs, training) if self.mode else self._eagerly
            torch.manual_seed(seed)
            outputs, seen, traced = run(inputs)
            if self.mode and not traced:
                raise AssertionError(f"{self.mode} ran the model eagerly: is compiling disabled?")
            self.loss = self.loss_of(outputs, target)
        buffers = self.model.named_buffers()
        return _arrays(equivalence.forward_results(seen, _tensors(outputs), buffers, self.loss))

    def backward(self) -> Arrays:
        named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        self.model.zero_grad()
        self.loss.backward(inputs=[p for _, p in named])
        return _arrays(labelled(Kind.GRADIENT, [(name, p.grad) for name, p in reversed(named)]))

    def update(self) -> Arrays:
        self.optimizer.step()
        return _arrays(labelled(Kind.UPDATED, self.model.named_parameters()))

    def load(self, other: "_Replica") -> None:
        self.model.load_state_dict(other.model.state_dict())

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True)

    def _eagerly(self, inputs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):  # parts of the model may be compiled
            return self.entry(inputs)

    def _graph(self, inputs: Any, training: bool) -> Callable[..., Any]:
        key = f"{training} {[tensor.shape for tensor in _tensors(inputs)]}"
        if key not in self.graphs:
            if self.mode == "export":
                self.graphs[key] = torch.export.export(self.entry, (inputs,)).module()
            else:
                self.graphs[key] = graphs.compiled(self.entry, str(self.mode))
        return self.graphs[key]

    @contextmanager
    def _default_dtype(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype or before)
        try:
            yield
        finally:
            torch.set_default_dtype(before)


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _arrays(tensors: dict[Label, Any]) -> Arrays:
    to_numpy = Backend().to_numpy
    return {name: to_numpy(x.to_dense()) for name, x in tensors.items() if x is not None}
