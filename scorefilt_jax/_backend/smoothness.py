"""Whether a traced function can have a corner, read from the operations that it uses."""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from scorefilt_jax._backend.jaxprs import Closure, opened

# Smooth wherever they are finite. A selection is too, unless a comparison of the argument makes it.
_SMOOTH = {
    *("add", "add_any", "raise", "sub", "neg", "mul", "div", "square", "integer_pow", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "atanh"),
    *("lgamma", "digamma", "polygamma", "cholesky", "triangular_solve"),
    *("dot_general", "reduce_sum", "reduce_prod", "cumsum", "select_n", "convert_element_type"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "copy", "pad"),
    *("slice", "dynamic_slice", "gather", "concatenate", "split", "stack", "unstack"),
}
# JAX's own functions that are smooth although they branch.
_SMOOTH_FUNCTIONS = ("logaddexp", "logaddexp2", "softplus", "log_sigmoid", "xlog1py")
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
# "raise" stands for adding a number that is not negative.
_KEEP_POSITIVE = ("raise", "mul", "div", "square", "integer_pow", "sqrt", "pow")


class _Kind(enum.IntEnum):
    """How a value depends on the argument, from the most harmless way to the least.

    A root has a corner where its argument reaches zero, also if it is written exp(a · log u).
    """

    CONSTANT = 0
    POSITIVE = 1  # but for a constant factor
    SMOOTH = 2
    LOGARITHM = 3  # of what may reach zero
    UNKNOWN = 4


def is_smooth(function: Closure) -> bool:
    """Whether a function is sure to be smooth in its arguments. False only means not sure."""
    kinds = [_Kind.CONSTANT] * len(function.constants)
    kinds += [_Kind.SMOOTH] * (len(function.jaxpr.invars) - len(kinds))
    return _Kind.UNKNOWN not in _results(function.jaxpr, kinds)


def _results(program: Any, arguments: Sequence[_Kind]) -> list[_Kind]:
    jaxpr, constants = opened(program)
    kinds = dict(zip(jaxpr.invars, [*[_Kind.CONSTANT] * len(constants), *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list[_Kind]:
        return [_Kind.CONSTANT if isinstance(atom, Literal) else kinds[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        name, inputs, options = equation.primitive.name, read(equation.invars), equation.params
        body = options.get("call_jaxpr", options.get("jaxpr")) if name in _CALLS else None
        if (
            body is not None
            and (called := opened(body)[0].debug_info.func_name) in _SMOOTH_FUNCTIONS
        ):
            name, body = called, None
        if name == "add" and any(isinstance(a, Literal) and a.val >= 0 for a in equation.invars):
            name = "raise"
        if body is not None:
            outputs = _results(body, inputs)
        else:
            outputs = [_result(name, inputs, options)] * len(equation.outvars)
        kinds.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _result(name: str, inputs: list[_Kind], options: dict[str, Any]) -> _Kind:
    worst = max(inputs, default=_Kind.CONSTANT)
    if worst in (_Kind.CONSTANT, _Kind.UNKNOWN):
        return worst
    is_root = name in ("sqrt", "pow") and inputs[0] <= _Kind.POSITIVE
    rounds = name == "convert_element_type" and options["new_dtype"].kind in "biu"
    if rounds or not (name in _SMOOTH or name in _SMOOTH_FUNCTIONS or is_root):
        return _Kind.UNKNOWN
    if name.startswith("exp") and worst == _Kind.LOGARITHM:
        return _Kind.UNKNOWN
    if name == "exp" or (name in _KEEP_POSITIVE and worst == _Kind.POSITIVE):
        return _Kind.POSITIVE
    return _Kind.LOGARITHM if name == "log" and worst > _Kind.POSITIVE else max(worst, _Kind.SMOOTH)
