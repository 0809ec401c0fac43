"""Labels for the entries of parameters, from the pandas names of regressors and columns."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from scorefilt_jax._core import entries
from scorefilt_jax._core.model import Fixed, Model
from scorefilt_jax._host.labels import Labels
from scorefilt_jax.densities import Density
from scorefilt_jax.densities.links import Correlation
from scorefilt_jax.score.design import regressors_of

Names = Sequence[str] | None


def column_names(data: object) -> Names:
    """Those of a table or a named series, if they tell the columns apart."""
    labels = Labels.of(data)
    names = [labels.name] if labels.columns is None else list(labels.columns)
    texts = [str(name) for name in names if name is not None]
    # A whole number in a label is a position.
    is_clear = len(set(texts)) == len(names) and not any(t.lstrip("-").isdigit() for t in texts)
    return texts if is_clear else None


def has_moving_coefficients(model: Model, x: object) -> bool:
    """A Bellman filter has no other kind."""
    return regressors_of(x) is not None and getattr(model, "regressors", "moving") == "moving"


def state_names(density: Density, columns: Names) -> Names:
    """A name for each coordinate of a density's state, if all belong to named columns."""
    if columns is None or density.row_shape != (len(columns),):
        return None
    names: list[str] = []
    for name, place in density.slices().items():
        own: Sequence[str] = columns if np.ndim(density.declared()[name].default) else [""]
        if isinstance(density.link(name), Correlation):
            own = [f"{a} & {b}" for i, b in enumerate(columns) for a in columns[:i]]
        if len(own) != place.stop - place.start:
            return None
        names += own if len(density.varying) == 1 else [f"{name} {n}".strip() for n in own]
    return names


def _axes(model: Model, name: str, ndim: int, y: object, x: object) -> list[Names]:
    """The names that may suit the last axes of a parameter."""
    columns, regressors = column_names(y), column_names(regressors_of(x))
    density = getattr(model, "density", None)
    if name.startswith("density."):
        return [columns] * ndim
    if isinstance(density, Density):
        moving = has_moving_coefficients(model, x)
        state = regressors if moving else state_names(density, columns)
        if name == "coefficients":
            return [state, regressors]
        has_lags = name == "score_loadings" or (
            name == "persistence" and getattr(model, "lags", (1,)) != (1,)
        )
        return [state] * (ndim - has_lags)
    if name == "coefficient_variance" and hasattr(model, "effects"):
        return [regressors and list(model.effects(regressors))]
    if "." in name and hasattr(model, "effects"):
        return [regressors] if name.endswith(".variance") else []
    is_by_column = name.endswith("_variance") or name.startswith("observation_")
    return [columns] * ndim if is_by_column else []


def entry_labels(model: Model, y: object, x: object) -> dict[str, list[str]]:
    """For each parameter, a label for each entry: ``coefficients[law]``, or by position."""
    labels = {}
    for name, value in model.parameters().items():
        shape = np.shape(value)
        offered = [None] * len(shape) + _axes(model, name, len(shape), y, x)
        axes = [
            names if names is not None and len(names) == size else list(map(str, range(size)))
            for names, size in zip(offered[len(offered) - len(shape) :], shape, strict=True)
        ]
        labels[name] = [entries.label(name, index) for index in itertools.product(*axes)]
    return labels


def by_position(fixed: Fixed, model: Model, y: object, x: object) -> Fixed:
    """``fixed`` with a position in place of each name in brackets."""

    def translated(given: str) -> str:
        name, inside = entries.split(given)
        if inside is None:
            return given
        known = entry_labels(model, y, x)[name := model.resolve(name)]
        if (label := f"{name}[{inside}]") not in known:
            if any(map(str.isalpha, inside)):
                raise ValueError(f"{name} has no entry [{inside}]; it has {', '.join(known)}")
            return given
        shape = np.shape(model.parameters()[name])
        return entries.label(name, np.unravel_index(known.index(label), shape))

    if isinstance(fixed, Mapping):
        return {translated(name): value for name, value in fixed.items()}
    return tuple(map(translated, [fixed] if isinstance(fixed, str) else fixed))
