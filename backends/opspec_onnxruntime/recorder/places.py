"""The layer and the source line that an exporter has left on a node."""

import re
from collections.abc import Collection

from onnx import NodeProto

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
_FRAME = re.compile(r'File "([^"]*)", line (\d+)')


class Places:
    """`weights` are the names of the model's weights."""

    def __init__(self, weights: Collection[str]) -> None:
        self._owners = {
            name: name.rpartition(".")[0] for name in weights if re.fullmatch(r"[\w.]+\.\w+", name)
        }
        paths = [owner.split(".") for owner in self._owners.values()]
        self._layers = {".".join(path[: n + 1]) for path in paths for n in range(len(path))}

    def layer(self, node: NodeProto) -> str:
        """From torch's metadata, or a path in the node's name, or else a weight's name."""
        if scopes := re.findall(r"'([^']*)'", _metadata(node, _SCOPES))[:-1]:
            return str(scopes[-1])
        if "/" in node.name:
            return self._of_path([part for part in node.name.split("/")[:-1] if part])
        return next((self._owners[name] for name in node.input if name in self._owners), "")

    def _of_path(self, parts: list[str]) -> str:
        """As "/layer1/layer1.0/relu_1/Relu" is the second call of "layer1.0.relu"."""
        path, before = "", ""
        for part in parts:
            own = part.removeprefix(f"{before}.") if before else part
            path, before = f"{path}.{own}" if path else own, part
            first = re.sub(r"_\d+$", "", path)
            if path not in self._layers and first in self._layers:
                path = first
            self._layers.add(path)
        return path


def source_of(node: NodeProto) -> str:
    frames = [
        (re.split(r"[/\\]", file), line) for file, line in _FRAME.findall(_metadata(node, _STACK))
    ]
    own = [f"{path[-1]}:{line}" for path, line in frames if "torch" not in path[:-1]]
    return own[-1] if own else ""


def _metadata(node: NodeProto, key: str) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == key), "")
