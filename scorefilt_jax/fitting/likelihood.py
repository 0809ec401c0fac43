"""Maximum likelihood for a stack of series: the compiled parts, and the search that calls them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._backend import devices
from scorefilt_jax._backend.devices import cores
from scorefilt_jax._backend.old_devices import Resident
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import missing_rows
from scorefilt_jax._core.model import Model, SearchSpace
from scorefilt_jax._core.space import Coordinates, inside
from scorefilt_jax._core.status import Status
from scorefilt_jax._host.batch import CPU_LANES, member, rows_at_once
from scorefilt_jax.bounds import region
from scorefilt_jax.solvers import nearby, trust_region

# Free values are unit-free, so less curvature than this means that the data do not pin one down.
FLAT = 1e-4
# From this length on, a likelihood is so nearly quadratic that one-sided differences give
# standard errors to three digits.
LONG_SERIES = 2000

# Threads that traced the decoders at once would each get their own, and compile for each.
_POSING = threading.Lock()

Decoder = Callable[[Array], Model]


@dataclass(frozen=True)
class Settings:
    fixed: frozenset[str]
    constraints: SearchSpace
    max_steps: int
    certified: bool = False
    starts: str = "all"

    def __post_init__(self) -> None:
        if self.starts not in ("all", "model"):
            raise ValueError(f'starts must be "all" or "model", but it is {self.starts!r}')


class Optimum(eqx.Module):
    """Where each search ended. Flat arrays run over the entries of the free parameters, by name."""

    model: Any
    log_likelihood: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    n_parameters: np.ndarray
    n_observations: np.ndarray
    covariance: np.ndarray
    identified: np.ndarray


def maximise(
    models: Model, ys: np.ndarray, xs: Any, settings: Settings, borrowed: np.ndarray | None = None
) -> Optimum:
    """Fit each of a stack of series. Every leaf of the arguments has a leading axis.

    If the models are fits to nearly the same data, their ``borrowed`` covariances can stand in
    for every Hessian. The result's ``covariance`` and ``identified`` then mean nothing.
    """
    data = Resident((models, ys, xs))
    with _POSING:
        starts, decoders = data.run(_pose, settings.fixed, settings.constraints, settings.certified)
    problems = Resident((decoders, *data.tree[1:]))
    starts = np.asarray(starts)
    alone_and_long = len(ys) == 1 and ys.shape[1] >= LONG_SERIES and devices.on_cpu()
    room = rows_at_once(*member((models, ys, xs), 0)) // ys.shape[1]
    objective = trust_region.Objective(
        _on_request(problems, _cost_and_gradient, starts, room, share=alone_and_long),
        float(np.finfo(starts.dtype).eps),
        nearly_quadratic=ys.shape[1] >= LONG_SERIES,
        kinked_hessians=_on_request(problems, _hessian, starts, 1) if models.kinked else None,
    )
    observed = ys.shape[1] - np.count_nonzero(missing_rows(ys, 2), axis=1)
    # Short series often have several maxima, and are cheap to search from poorer starts too.
    patience = np.maximum(20_000 / observed, 3.0)
    # The model's own values come last. Choosing here lets both settings share compiled code.
    tried = starts[:, -1:] if settings.starts == "model" else starts
    if borrowed is None:
        best, steps = trust_region.minimise(
            objective, tried.astype(float), settings.max_steps, patience
        )
    else:
        slopes = np.asarray(problems.run(_decode, settings.fixed, rows=(starts[:, -1],))[1], float)
        sizes = np.linalg.norm(slopes, axis=2, keepdims=True)
        undo = np.linalg.pinv(slopes / sizes) / sizes.mT
        best, steps = nearby.follow(
            objective, starts[:, -1].astype(float), undo @ borrowed @ undo.mT
        )

    vectors = best.vector.astype(starts.dtype)
    fitted, slopes = problems.run(_decode, settings.fixed, rows=(vectors,))
    status = best.status
    if models.may_be_degenerate(ys):
        collapsed = np.asarray(Resident((fitted, *data.tree[1:])).run(_is_degenerate))
        status = np.where(collapsed & np.isfinite(best.cost), Status.DEGENERATE, status)
    if settings.certified:
        proved = np.asarray(Resident((fitted, *data.tree[1:])).run(region.certified_each))
        status = np.where((status == Status.CONVERGED) & ~proved, Status.UNCERTIFIED, status)
    loadings, flat = np.asarray(slopes) @ best.axes, best.curvatures[:, None, :] < FLAT
    spread = np.where(flat, 0.0, loadings / np.sqrt(np.maximum(best.curvatures[:, None, :], FLAT)))
    on_flat = np.sum(loadings**2 * flat, axis=2) >= 1e-4 * np.sum(loadings**2, axis=2)
    return Optimum(
        model=jax.tree.map(lambda leaf: np.asarray(leaf) if eqx.is_array(leaf) else leaf, fitted),
        log_likelihood=-best.cost,
        status=status,
        steps=steps,
        n_parameters=np.full(len(ys), starts.shape[2]),
        n_observations=observed,
        covariance=spread @ spread.mT,
        identified=~on_flat & (status == Status.CONVERGED)[:, None],
    )


def _each(function: Callable[..., Any], *stacks: Any) -> Any:
    if len(jax.tree.leaves(eqx.filter(stacks, eqx.is_array))[0]) > 1:
        return eqx.filter_vmap(function)(*stacks)
    # Tracing through a vmap would take half as long again.
    return member(function(*member(stacks, 0)), np.newaxis)


def _pose(
    models: Model,
    ys: Array,
    xs: Any,
    fixed: frozenset[str],
    constraints: SearchSpace,
    certified: bool,
) -> tuple[Array, Decoder]:
    """The starting vectors, and functions from a vector to a model that hold their own numbers."""

    def pose(model: Model, y: Array, x: Any) -> tuple[Array, Decoder]:
        space = model.search_space(y, x) | constraints
        space = region.restrict(model, space, x, fixed) if certified else space
        coordinates = Coordinates(model, space, fixed)
        starts = inside(coordinates.start_vectors(model.starts(y, x, fixed)))
        return starts, eqx.filter_closure_convert(coordinates.to_model, starts[0])

    return _each(pose, models, ys, xs)


def _cost(vector: Array, decode: Decoder, y: Array, x: Any) -> Array:
    return -decode(vector).log_likelihood(y, x)


def _cost_and_gradient(*arguments: Any) -> tuple[Array, Array]:
    return jax.value_and_grad(_cost)(*arguments)


def _hessian(*arguments: Any) -> Array:
    return jax.hessian(_cost)(*arguments)


def _on_request(
    problems: Resident,
    function: Callable[..., Any],
    starts: np.ndarray,
    room: int,
    share: bool = False,
) -> Callable[[np.ndarray, np.ndarray], Any]:
    """``function`` for any list of series and vectors, without compiling again.

    An accelerator has ``room`` for this many at once. With ``share``, the cores divide
    each list.
    """
    count, per_series, size = starts.shape
    held = count // problems.devices
    most = held * max(per_series, 2 * size)
    lanes = min(held, CPU_LANES) if devices.on_cpu() else min(max(room, held), most)
    capacity = -(-most // lanes) * lanes

    # Spare lanes get a real vector, on which no inner solver spins.
    spare = np.repeat(starts[::held, 0], capacity, axis=0)
    answer = problems.bind(_answer, function, lanes)

    def evaluate(ids: np.ndarray, vectors: np.ndarray) -> Any:
        counts, slots = np.array([len(ids)]), np.arange(len(ids))
        if problems.devices > 1:
            # ``ids`` ascend, so each device's requests form one run.
            device = ids // held
            counts = np.bincount(device, minlength=problems.devices)
            slots += device * capacity - (np.cumsum(counts) - counts)[device]
        series, points = np.zeros(len(spare), np.int32), spare.copy()
        series[slots], points[slots] = ids % held, vectors
        answers = answer(series, points, counts)
        return jax.tree.map(lambda rows: np.asarray(rows, dtype=float)[slots], answers)

    def on_all_cores(ids: np.ndarray, vectors: np.ndarray) -> Any:
        if len(ids) == 1:
            return evaluate(ids, vectors)
        size = -(-len(ids) // cores())
        parts = [slice(start, start + size) for start in range(0, len(ids), size)]
        answers = [evaluate(ids[part], vectors[part]) for part in parts]
        return tuple(map(np.concatenate, zip(*answers, strict=True)))

    return on_all_cores if share else evaluate


def _answer(
    decoders: Decoder,
    ys: Array,
    xs: Any,
    series: Array,
    vectors: Array,
    count: Array,
    function: Callable[..., Any],
    lanes: int,
) -> Any:
    """Apply ``function`` to the first ``count`` requests, ``lanes`` at a time."""
    arrays, others = eqx.partition((decoders, ys, xs), eqx.is_array)
    series, vectors = series.reshape(-1, lanes), vectors.reshape(-1, lanes, vectors.shape[1])

    def one(index: Array, vector: Array) -> Any:
        problem = jax.tree.map(lambda leaf: leaf[index if len(ys) > 1 else 0], arrays)
        return function(vector, *eqx.combine(problem, others))

    @jax.jit
    def block(number: Array) -> Any:
        if lanes == 1:
            return jax.tree.map(lambda a: a[None], one(series[number, 0], vectors[number, 0]))
        return jax.vmap(one)(series[number], vectors[number])

    def fill(number: Array, answers: Any) -> Any:
        return jax.tree.map(
            lambda whole, part: jax.lax.dynamic_update_index_in_dim(whole, part, number, 0),
            answers,
            block(number),
        )

    shapes = block.eval_shape(count[0])
    blank = jax.tree.map(lambda part: jnp.zeros((len(series), *part.shape), part.dtype), shapes)
    answers = jax.lax.fori_loop(jnp.zeros_like(count[0]), -(-count[0] // lanes), fill, blank)
    return jax.tree.map(lambda whole: whole.reshape(-1, *whole.shape[2:]), answers)


def _decode(
    decoders: Decoder, ys: Array, xs: Any, vectors: Array, fixed: frozenset[str]
) -> tuple[Model, Array]:
    """The models, and the derivatives of their free parameters in the vectors."""

    def one(decode: Decoder, vector: Array) -> tuple[Model, Array]:
        def natural(vector: Array) -> Array:
            values = decode(vector).parameters()
            return ravel_pytree({name: values[name] for name in values.keys() - fixed})[0]

        return decode(vector), jax.jacfwd(natural)(vector)

    return _each(one, decoders, vectors)


def _is_degenerate(models: Model, ys: Array, xs: Any) -> Array:
    return _each(lambda model, y, x: model.is_degenerate(y, x), models, ys, xs)


@Program
def sandwich(model: Model, y: Array, x: Any, covariance: Array, names: tuple[str, ...]) -> Array:
    """The covariance that holds even if the density is wrong, from the spread of the scores."""
    values, unravel = ravel_pytree({name: model.parameters()[name] for name in names})

    def log_densities(values: Array) -> Array:
        return model.with_parameters(unravel(values)).filter(y, x).log_densities

    influence = jax.vmap(lambda row: jax.jvp(log_densities, (values,), (row,))[1])(covariance)
    return influence @ influence.T
