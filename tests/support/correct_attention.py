"""Blockwise attention, and the other places where a correct kernel puts the scale."""

import math

import numpy as np

from support.plain import Plain
from support.plain_attention import swapped
from support.stepwise import Stepwise

LOG2_E = math.log2(math.e)


class Flash(Plain):
    """An online softmax, and a backward pass from the saved log-sum-exp and the stored result."""

    differs_in = ("attention",)
    block = 64

    def narrow(self, x):
        """As the operand of a product, which has the inputs' type."""
        return x.astype(self.stored).astype(x.dtype)

    def power(self, x):
        return np.exp(x)

    def logarithm(self, x):
        return np.log(x)

    def starts(self, keys):
        return range(0, keys, self.block)

    def shift_of(self, peak):
        """What a block's scores lose. Until a row has met a key, its maximum is -inf."""
        return np.where(peak == -np.inf, 0, peak)

    def next_total(self, total, rescale, terms):
        return total * rescale + terms.sum(-1, keepdims=True)

    def next_result(self, result, rescale, part):
        return result * rescale + part

    def online(self, scores, value):
        """The result, and each row's log-sum-exp."""
        peak = np.full((*scores.shape[:-1], 1), -np.inf, scores.dtype)
        total, result = (
            np.zeros_like(peak),
            np.zeros(peak.shape[:-1] + value.shape[-1:], peak.dtype),
        )
        for start in self.starts(scores.shape[-1]):
            some = np.s_[start : start + self.block]
            before, peak = peak, np.maximum(peak, scores[..., some].max(-1, keepdims=True))
            rescale, terms = (
                self.power(x - self.shift_of(peak)) for x in (before, scores[..., some])
            )
            total = self.next_total(total, rescale, terms)
            result = self.next_result(result, rescale, self.narrow(terms) @ value[..., some, :])
        log_total = np.where(total == 0, np.inf, peak + self.logarithm(total))
        return result * (1 / np.where(total == 0, 1, total)), log_total

    def attend(self, scores, value):
        return self.online(scores, value)[0]

    def weights_and_mean(self, scores, value, grad, grad_weights):
        y, log_total = self.online(scores, value)
        mean = (grad * self.narrow(y)).sum(-1, keepdims=True)
        return self.narrow(self.power(scores - log_total)), mean


class FlashBase2(Flash):
    """The query takes the scale and log2(e), and is rounded again. The blocks run backward."""

    block = 32

    def attention_scores(self, query, key, mask, bias, scale, causal):
        bias = None if bias is None else bias * LOG2_E
        query = self.narrow(query * (scale * LOG2_E))
        return super().attention_scores(query, key, mask, bias, 1.0, causal)

    def starts(self, keys):
        return reversed(super().starts(keys))

    def power(self, x):
        return np.exp2(x)

    def logarithm(self, x):
        return np.log2(x)


class FlashScalingKeys(Flash):
    """The backward pass scales the key and the forward pass does not, so their scores differ."""

    def attention_grad(self, grad, *tensors, **attrs):
        query, key, _, mask, bias = map(self.read, tensors)
        self.stored = grad.dtype
        with np.errstate(all="ignore"):
            (key,) = self.by_query_head(query, key)
            scaled = self.narrow(key * attrs["scale"])
            self.again = self.attention_scores(query, scaled, mask, bias, 1.0, attrs["causal"])
        return super().attention_grad(grad, *tensors, **attrs)

    def weights_and_mean(self, scores, value, grad, grad_weights):
        _, mean = super().weights_and_mean(scores, value, grad, grad_weights)
        return self.narrow(np.exp(self.again - self.online(scores, value)[1])), mean


class FlashDecoding(Flash):
    """Each third of the keys gives a stored result. They are merged by their log-sum-exp."""

    def attend(self, scores, value):
        thirds = zip(np.array_split(scores, 3, -1), np.array_split(value, 3, -2), strict=True)
        results, logs = map(np.stack, zip(*(self.online(*third) for third in thirds), strict=True))
        shares = self.attention_weights(np.moveaxis(np.where(logs == np.inf, -np.inf, logs), 0, -1))
        return (np.moveaxis(shares, -1, 0) * self.narrow(results)).sum(0)


class OneKeyAtATime(Flash):
    """Every key rescales the running sums."""

    def online(self, scores, value):
        self.block = max(scores.shape[-1] // 256, 1)  # which keeps the longest cases quick
        return super().online(scores, value)


class ThreeSteps(Stepwise):
    """Every step is rounded to the half type, and so is each broadcast copy's gradient."""

    differs_in = ("matmul", "attention")

    def product(self, a, b):
        return a @ b


class SplitScale(ThreeSteps):
    """The scale's root goes into each operand, as ONNX has it."""

    differs_in = ("attention",)

    def scaled_products(self, query, key, scale):
        root = math.sqrt(abs(scale))
        return (query * math.copysign(root, scale)) @ swapped(key * root)


CORRECT = (
    *(Flash, FlashBase2, FlashScalingKeys, FlashDecoding, OneKeyAtATime),
    *(ThreeSteps, SplitScale),
)
