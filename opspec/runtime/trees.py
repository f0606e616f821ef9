"""Nested dicts, lists and tuples of tensors."""

from collections.abc import Callable
from typing import Any


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf. None stays None."""
    if isinstance(tree, dict):
        return {key: tree_map(function, value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [tree_map(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return None if tree is None else function(tree)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def with_leaves(tree: Any, values: Any) -> Any:
    """`tree` with its leaves replaced, in order."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)
