"""JAX's operations on small arrays, as C expressions for each entry."""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from scorefilt_jax._backend.kernels import random

C_TYPES = {
    "bool": "bool",
    "int32": "int",
    "int64": "long long",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
    random.KEY: "unsigned long long",
}

PRELUDE = """
template <class To, class From> __device__ inline To bits(From value) {
  union { From from; To to; } both;
  both.from = value;
  return both.to;
}
template <class T> __device__ inline T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T smaller(T a, T b) { return a < b || a != a ? a : b; }
"""

_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "cbrt", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "lgamma"),
)
CALL = re.compile(rf"\b({'|'.join(_FUNCTIONS)}|pow|atan2|erfinv|threefry)\(")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ARITHMETIC = {"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
# {T} is the type of the result.
_FORMULAS = {
    **{name: name + "({0})" for name in _FUNCTIONS},
    **{
        name: f"{{0}} {sign} {{1}}"
        for name, sign in (_COMPARISONS | _ARITHMETIC | _BITWISE).items()
    },
    # C leaves a shift by the whole width undefined.
    "shift_left": "(unsigned long long){1} < 8 * sizeof({T}) ? {0} << {1} : 0",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "rsqrt": "rsqrt({0})",
    "erf_inv": "erfinv({0})",
    "logistic": "1 / (1 + exp(-{0}))",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "is_finite": "isfinite({0})",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "clamp": "smaller(larger({1}, {0}), {2})",
    "pow": "pow({0}, ({T}){1})",
    "atan2": "atan2({0}, {1})",
    "nextafter": "nextafter({0}, {1})",
    "convert_element_type": "({T}){0}",
    "bitcast_convert_type": "bits<{T}>({0})",
}
REDUCTIONS = {
    "reduce_sum": ("add", 0),
    "reduce_prod": ("mul", 1),
    "reduce_max": ("max", -math.inf),
    "reduce_min": ("min", math.inf),
    "reduce_and": ("and", True),
    "reduce_or": ("or", False),
}


class UnsupportedError(Exception):
    """The step uses something that is not translated, so XLA has to run its loop."""


def c_type(dtype: Any) -> str:
    if str(dtype) not in C_TYPES:
        raise UnsupportedError(f"values of type {dtype}")
    return C_TYPES[str(dtype)]


def literals(values: Any, dtype: Any) -> np.ndarray:
    """Exact C constants."""
    if str(dtype) == random.KEY:
        raise UnsupportedError("a constant key")
    name, values = c_type(dtype), np.asarray(values, dtype)

    def literal(value: Any) -> str:
        if not isinstance(value, float):
            return f"(({name}){int(value) % 2**64}ULL)"
        if math.isfinite(value):
            return f"(({name}){value!r})"
        return f"(({name})bits<double>({int(np.float64(value).view(np.uint64))}ULL))"

    return np.array([literal(value) for value in values.ravel().tolist()], object).reshape(
        values.shape
    )


def formula(name: str, params: dict[str, Any], count: int, dtype: Any) -> str | None:
    """The format of an elementwise operation on ``count`` operands, or ``None`` for any other."""
    floating = str(dtype).startswith("float")
    match name:
        case "select_n":
            return "".join(f"{{0}} == {k} ? {{{k + 1}}} : " for k in range(count - 2)) + (
                f"{{{count - 1}}}"
            )
        case "integer_pow":
            power = " * ".join(["{0}"] * abs(params["y"])) or "1"
            return power if params["y"] >= 0 else f"1 / ({power})"
        case "round":
            return "rint({0})" if params["rounding_method"] else "round({0})"
        case "abs":
            return "fabs({0})" if floating else "{0} < 0 ? -{0} : {0}"
        case "rem":
            return "fmod({0}, {1})" if floating else "{1} ? {0} % {1} : {0}"
        case "shift_right_logical" if str(dtype).startswith("uint"):
            return "{1} < 8 * sizeof({T}) ? {0} >> {1} : 0"
        case "shift_right_arithmetic" if str(dtype).startswith("int"):
            return "{0} >> ((unsigned long long){1} < 8 * sizeof({T}) ? {1} : 8 * sizeof({T}) - 1)"
        case "div" if not floating:
            return "{1} ? {0} / {1} : -1"
        case "not":
            return "!{0}" if dtype == np.bool_ else "~{0}"
    return _FORMULAS.get(name)


def _broadcast(array: np.ndarray, shape: Any, broadcast_dimensions: Any) -> np.ndarray:
    sizes = dict(zip(broadcast_dimensions, array.shape, strict=True))
    return np.broadcast_to(array.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _slice(array: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    spans: Any = (*map(slice, start_indices, limit_indices, strides or [1] * array.ndim), ...)
    return array[spans]


def _reshape(array: np.ndarray, new_sizes: Any, dimensions: Any) -> np.ndarray:
    return (array if dimensions is None else array.transpose(dimensions)).reshape(new_sizes)


def _pad(array: np.ndarray, filler: np.ndarray, padding_config: Any) -> np.ndarray:
    for axis, (low, high, interior) in enumerate(padding_config):
        array = np.moveaxis(array, axis, 0)
        places = low + (interior + 1) * np.arange(len(array))
        size = low + high + len(array) + interior * max(len(array) - 1, 0)
        padded = np.full((size, *array.shape[1:]), filler.item(), object)
        kept = (places >= 0) & (places < size)
        padded[places[kept]] = array[kept]
        array = np.moveaxis(padded, 0, axis)
    return array


def _iota(dtype: Any, shape: Any, dimension: int) -> np.ndarray:
    return literals(np.indices(shape)[dimension], dtype)


# Operations that only rearrange entries, and so cost nothing in a kernel.
REARRANGEMENTS: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "reshape": _reshape,
    "pad": _pad,
    "iota": _iota,
    "squeeze": lambda array, dimensions: np.squeeze(array, tuple(dimensions)),
    "transpose": lambda array, permutation: array.transpose(permutation),
    "rev": lambda array, dimensions: np.flip(array, tuple(dimensions)),
    "tile": lambda array, reps: np.tile(array, reps),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda array, axis: list(np.moveaxis(array, axis, 0)),
    "split": lambda array, sizes, axis: np.split(array, np.cumsum(sizes)[:-1], axis),
    "copy": lambda array: array,
    "stop_gradient": lambda array: array,
    "optimization_barrier": lambda *arrays: list(arrays),
}


def rearranged(name: str, operands: list[np.ndarray], params: dict[str, Any]) -> Any:
    options = {key: value for key, value in params.items() if "sharding" not in key}
    try:
        inspect.signature(REARRANGEMENTS[name]).bind(*operands, **options)
    except TypeError as error:
        raise UnsupportedError(f"{name} in a form that is new: {error}") from None
    return REARRANGEMENTS[name](*operands, **options)


def paired(left: np.ndarray, right: np.ndarray, dimension_numbers: Any) -> list[np.ndarray]:
    """The factors of ``dot_general``, aligned with its result and with one last axis to sum."""
    summed, batch = dimension_numbers

    def arranged(array: np.ndarray, side: int) -> np.ndarray:
        free = [i for i in range(array.ndim) if i not in (*summed[side], *batch[side])]
        array = array.transpose([*batch[side], *free, *summed[side]])
        kept = array.ndim - len(summed[side])
        return array.reshape(*array.shape[:kept], math.prod(array.shape[kept:]))

    left, right, shared = arranged(left, 0), arranged(right, 1), len(batch[0])
    return [
        np.expand_dims(left, tuple(range(left.ndim - 1, left.ndim + right.ndim - shared - 2))),
        np.expand_dims(right, tuple(range(shared, left.ndim - 1))),
    ]
