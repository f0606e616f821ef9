"""Say why two aligned calls were given different inputs."""

from dataclasses import replace

from opspec.trace.calls import INPUT, OUTPUT, Node
from opspec_conformance.compare.aligned.pair import Pair
from opspec_conformance.compare.results import Difference
from opspec_conformance.compare.side import Route
from opspec_conformance.compare.values import channels_moved, distance, explain, roundoff

_LISTED = 6


def routes_to(pair: Pair, name: str, partners: dict[Node, Node]) -> tuple[Route, Route]:
    a, b = pair.sides
    return a.route(pair.a, name, partners), b.route(pair.b, pair.names_in_b[name], partners)


def why_inputs_differ(pair: Pair, name: str, partners: dict[Node, Node]) -> Difference:
    sides, routes = pair.sides, routes_to(pair, name, partners)
    origins = [route.origin for route in routes]
    at_start = all(origin is None or origin.op == INPUT for origin in origins)
    if at_start and (how := _model_inputs_differ(pair, name, routes)):
        return pair.difference("input", f"the model's input {how}")

    here = sides[0].name(pair.a)
    between, in_b = (
        f"between {side.name(origin)} and {side.name(call)}"
        for side, origin, call in zip(sides, origins, (pair.a, pair.b), strict=True)
    )
    between += f" ({in_b} in B)" * (in_b != between)
    code = [
        side.outside_code(route, call) if route.through_outside else []
        for side, route, call in zip(sides, routes, (pair.a, pair.b), strict=True)
    ]
    if (dropout := _dropout(pair, code, between)) is not None:
        return dropout

    what = "the result" if pair.a.op == OUTPUT else f"the input of {here}"
    effect = f"{what} {explain(*pair.load(*pair.flowing(name)))}"
    outside = any(route.through_outside for route in routes)
    lone = [(side, route) for side, route in zip(sides, routes, strict=True) if route.unpaired]
    ran = [
        [labelled(call) for call in route.unpaired] + [_with_layer(*note) for note in notes]
        for route, notes in zip(routes, code, strict=True)
    ]
    if len(lone) == 1 and not outside:
        side, route = lone[0]
        message = f"{listed(ran[side is sides[1]])} runs only in {side.label}, {between}"
    elif lone or (outside and any(ran)):
        message = f"{between}, A runs {listed(ran[0])} and B runs {listed(ran[1])}"
    elif outside:
        message = f"code outside the spec differs {between}"
    elif at_start or (origins[0] is not None and partners.get(origins[0]) is origins[1]):
        message = f"the tensor is rearranged {between}"
    else:
        feeders = [side.name(origin) for side, origin in zip(sides, origins, strict=True)]
        message = f"it is fed by {feeders[0]} in A, but by {feeders[1]} in B"
    found = pair.difference("outside" if outside and not lone else "wiring", f"{message}; {effect}")
    if not lone:
        return found
    side, route = lone[0]
    call = route.unpaired[0]
    label = side.label if len(lone) == 1 else None
    return replace(
        found, layer=side.name(call), other_layer=None, sources=[call.source], side=label
    )


def _model_inputs_differ(pair: Pair, name: str, routes: tuple[Route, Route]) -> str | None:
    recorded = [side.model_inputs(route) for side, route in zip(pair.sides, routes, strict=True)]
    direct = not any(route.through_outside for route in routes) or not all(recorded)
    if direct and not any(route.unpaired for route in routes):
        return explain(*pair.load(*pair.flowing(name)), images=True)
    for first, second in zip(*recorded, strict=False):
        a, b = pair.sides[0].load(first), pair.sides[1].load(second)
        layouts = [b.transpose(axes) for axes in channels_moved(b.ndim)] if b.ndim > 2 else []
        fitting = [view for view in (b, *layouts) if view.shape == a.shape] or [b]
        if min(distance(a, view) for view in fitting) > 4 * roundoff(first.dtype, second.dtype)[0]:
            return explain(a, fitting[0], images=True)
    return None


def _dropout(
    pair: Pair, code: list[list[tuple[str, str | None]]], between: str
) -> Difference | None:
    layers = [[layer for name, layer in notes if name == "dropout"] for notes in code]
    if not any(layers):
        return None
    if all(layers):
        message = f"dropout draws other masks in A and B, {between}: set it to 0, or use eval mode"
        found = pair.difference("outside", message)
    else:
        side = "A" if layers[0] else "B"
        message = f"dropout is active only in {side}, as in training mode, {between}"
        found = replace(pair.difference("attribute", message), side=side)
    layer = (layers[0] or layers[1])[0]
    return replace(found, layer=layer, other_layer=None, sources=[]) if layer else found


def labelled(call: Node) -> str:
    widths = f" by {call.attrs['widths']}" if "widths" in call.attrs else ""
    return _with_layer(call.op, call.layer) + widths


def _with_layer(function: str, layer: str | None) -> str:
    return f"{function} ({layer})" if layer else function


def listed(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED)) or "nothing"
