"""The part of `Plain` that has conv_transpose2d and resize."""

import math

import numpy as np

from support.plain_kit import storing, to_first, to_layout


class PlainUpsampling:
    def landings(self, x, weight, stride, padding, output_padding, dilation, groups):
        """The result's shape, and each product's flat index in it, or its size where it is cut.

        The indices are (groups, outputs * taps, batch * positions).
        """
        places, size = [], []
        for i in (0, 1):
            starts = np.arange(x.shape[2 + i]) * stride[i]
            uncut = np.arange(weight.shape[2 + i])[:, None] * dilation[i] + starts
            places.append(uncut - padding[i][0])
            size.append(uncut.max() + 1 + output_padding[i] - sum(padding[i]))
        shape = (len(x), weight.shape[1] * groups, *size)
        rows, columns = places[0][:, None, None, :, None], places[1][:, None, None, :]
        planes = np.arange(shape[0] * shape[1]).reshape(shape[:2]).T[:, None, None, :, None, None]
        inside = (rows >= 0) & (rows < size[0]) & (columns >= 0) & (columns < size[1])
        index = np.where(inside, (planes * size[0] + rows) * size[1] + columns, math.prod(shape))
        return shape, index.reshape(groups, weight[0].size, x[:, 0].size)

    @storing
    def conv_transpose2d(self, x, weight, bias, layout, **attrs):
        x, groups = to_first(x, layout), attrs["groups"]
        shape, index = self.landings(x, weight, **attrs)
        filters = weight.reshape(groups, -1, weight[0].size)
        images = x.swapaxes(0, 1).reshape(*filters.shape[:2], x[:, 0].size)
        parts = self.product(filters.swapaxes(1, 2), images)
        y = self.route(math.prod(shape), index, parts).reshape(shape)
        return to_layout(y if bias is None else y + bias[:, None, None], layout)

    @storing
    def conv_transpose2d_grad(self, grad, x, weight, bias, layout, **attrs):
        x, grad, groups = to_first(x, layout), to_first(grad, layout), attrs["groups"]
        columns = np.append(grad, grad.dtype.type(0))[self.landings(x, weight, **attrs)[1]]
        filters = weight.reshape(groups, -1, weight[0].size)
        images = x.swapaxes(0, 1).reshape(*filters.shape[:2], x[:, 0].size)
        dx = self.product(filters, columns).reshape(x.swapaxes(0, 1).shape).swapaxes(0, 1)
        return (
            to_layout(dx, layout),
            self.product(images, columns.swapaxes(1, 2)).reshape(weight.shape),
            self.total(self.rows(grad, "NCHW"), 1).ravel(),
        )

    def sampled_at(self, kind, length, size, scale, coordinates):
        """Each output's place in the input, computed in the type `kind`."""
        i = np.arange(size, dtype=kind)
        resized = size if scale is None else length * scale
        if size == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
            return i
        if coordinates == "align_corners":
            return i * (kind(length - 1) / kind(size - 1))
        step = kind(length) / kind(size) if scale is None else kind(1 / scale)
        if coordinates == "asymmetric":
            return i * step
        shift = length / 2 * (1 - size / resized) if coordinates == "half_pixel_symmetric" else 0
        return (i + 0.5) * step - 0.5 + kind(shift)

    def nearest(self, places, rounding):
        below = np.floor(places)
        past = {"floor": 1, "ceil": 0}.get(rounding, 0.5)
        tied = (places - below == past) & (rounding == "round_prefer_ceil")
        return below + ((places - below > past) | tied)

    def neighbours(self, places, length):
        """The two inputs of each output, and the second one's weight."""
        places = np.clip(places, 0, length - 1)
        lower = places.astype(int)
        return lower, np.minimum(lower + 1, length - 1), (places - lower).astype(places.dtype)

    def samples(self, x, size, mode, coordinates, rounding, scale):
        """For the rows and the columns, the inputs that each output reads, and their weights."""
        for i, length in enumerate(x.shape[2:]):
            places = self.sampled_at(x.dtype.type, length, size[i], scale and scale[i], coordinates)
            if mode == "nearest":
                yield [(np.clip(self.nearest(places, rounding), 0, length - 1).astype(int), None)]
            else:
                lower, upper, weight = self.neighbours(places, length)
                yield [(lower, 1 - weight), (upper, weight)]

    def between(self, a, b, weight_of_a, weight_of_b):
        return a * weight_of_a + b * weight_of_b

    @storing
    def resize(self, x, layout, **attrs):
        x = to_first(x, layout)
        for taps in self.samples(x, **attrs):
            x = x.swapaxes(2, 3)
            index, weights = zip(*taps, strict=True)
            parts = [x[..., one] for one in index]
            x = parts[0] if len(parts) == 1 else self.between(*parts, *weights)
        return to_layout(x, layout)

    def handed_back(self, grad, weights):
        """What each of an output's inputs gets of its gradient."""
        return [grad if weight is None else grad * weight for weight in weights]

    @storing
    def resize_grad(self, grad, x, layout, **attrs):
        x, grad = to_first(x, layout), to_first(grad, layout)
        for length, taps in zip(x.shape[2:], self.samples(x, **attrs), strict=True):
            grad = grad.swapaxes(2, 3)
            index, weights = zip(*taps, strict=True)
            starts = length * np.arange(math.prod(grad.shape[:3])).reshape(*grad.shape[:3], 1)
            flat = np.stack([starts + one for one in index], -1)
            parts = np.stack(self.handed_back(grad, weights), -1)
            grad = self.route(starts.size * length, flat, parts).reshape(*grad.shape[:3], length)
        return (to_layout(grad, layout),)
