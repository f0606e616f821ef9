"""A device with fast elementary functions, each about as wrong as its maker allows."""

import numpy as np

from support.plain import Plain

ULP = 2.0**-23


def wobble(x):
    """A fixed, irregular function of the bits of `x`, from -1 to 1."""
    bits = np.asarray(x, np.float32).view(np.uint32).astype(np.uint64)
    return (bits * 2654435761 >> 12 & 1023) / 511.5 - 1


def off_by(exact, x, relative, absolute=0.0):
    error = wobble(x) * (relative * np.abs(exact) + absolute)
    return np.asarray(exact + np.where(np.isfinite(error), error, 0)).astype(np.float32)


def fast_exp(x):
    return off_by(np.exp(x), x, (1.5 + 1.9 * np.abs(x)) * ULP)


def fast_log(x):
    near_one = (x >= 0.5) & (x <= 2)
    return off_by(np.log(x), x, ~near_one * 2.5 * ULP, near_one * 2.0**-21.41)


def fast_divide(x, y):
    quotient = off_by(x / y, x + y, 2 * ULP)
    return np.where(np.abs(y) > 2.0**126, x * np.float32(0), quotient).astype(np.float32)


def fast_sqrt(x):
    """As shaders have it, the reciprocal of the reciprocal root."""
    return off_by(np.sqrt(x), x, 3.5 * ULP)


def fast_tanh(x):
    return np.clip(off_by(np.tanh(x), x, 0.99 * 2.0**-11 * (np.abs(x) < 9)), -1, 1)


_FAST = {
    np.exp: fast_exp,
    np.expm1: lambda x: fast_exp(x) - np.float32(1),
    np.log: fast_log,
    np.divide: fast_divide,
    np.sqrt: fast_sqrt,
    np.tanh: fast_tanh,
}


class Fast(np.ndarray):
    """A float32 array on which NumPy's elementary functions are the fast ones."""

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        plain = [np.asarray(x) if isinstance(x, Fast) else x for x in inputs]
        if method == "__call__" and ufunc in _FAST and not options:
            result = _FAST[ufunc](*(np.asarray(x, np.float64) for x in plain))
        else:
            result = getattr(ufunc, method)(*plain, **options)
        if out is not None:
            out[0][...] = result
            return out[0]
        floating = result is not None and result.dtype == np.float32
        return np.asarray(result).view(Fast) if floating else result

    def __array_function__(self, function, types, args, options):
        result = super().__array_function__(function, types, args, options)
        floating = type(result) is np.ndarray and result.dtype == np.float32
        return result.view(Fast) if floating else result


class FastMath(Plain):
    dtypes = ("float32", "float16")
    accuracy = ("fast-math",)
    differs_in = (
        *("sigmoid", "elu", "hswish", "gelu", "silu", "tanh", "softmax", "log_softmax"),
        *("cross_entropy", "attention", "avg_pool2d", "global_avg_pool2d", "batch_norm"),
        *("inplace_abn", "layer_norm", "rms_norm", "group_norm"),
    )

    def read(self, x):
        x = super().read(x)
        return x.view(Fast) if x is not None and x.dtype.kind == "f" else x

    def store(self, x, dtype):
        return super().store(np.asarray(x), dtype)


CORRECT = (FastMath,)
