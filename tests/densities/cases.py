"""One set of parameter values for every family, and an independent log density for each."""

import itertools
import math

import numpy as np
from scipy import integrate, special, stats

from scorefilt_jax import densities

CORRELATION = np.array([[1, 0.5, -0.2], [0.5, 1, 0.3], [-0.2, 0.3, 1]])
CENTRES, SPREADS, SHARES = (
    np.array([0.3, -1, 2]),
    np.array([0.8, 1.5, 2]),
    np.array([0.5, 0.3, 0.2]),
)


def skew_t(y, location, scale, skew, df):
    stretch = np.where(y > location, 1 + skew, 1 - skew)
    return stats.t(df).logpdf((y - location) / (scale * stretch)) - np.log(scale)


def hansen(y, mean, variance, df, skew=0.0):
    shift = 4 * skew * stats.t.pdf(0, df) * df / (df - 1)
    scale = (variance / ((1 + 3 * skew**2) * df / (df - 2) - shift**2)) ** 0.5
    return skew_t(y, mean - scale * shift, scale, skew, df)


def standardised_ged(y, mean, variance, shape):
    return stats.gennorm.logpdf(y, shape, mean, variance**0.5 / stats.gennorm.std(shape))


def check_loss(y, location, scale, level):
    width = scale * np.sqrt(level * (1 - level))
    return np.log(level * (1 - level) / width) - (y - location) * (level - (y < location)) / width


def asymmetric_squares(y, location, scale, level):
    variance = scale**2 * np.sqrt(level * (1 - level))
    total = np.sqrt(np.pi * variance / 2) * (level**-0.5 + (1 - level) ** -0.5)
    return -np.abs(level - (y < location)) * (y - location) ** 2 / (2 * variance) - np.log(total)


def double_poisson(y, mean, precision):
    def kernel(k):
        saturated = stats.poisson.logpmf(k, k)
        return precision * stats.poisson.logpmf(k, mean) + (1 - precision) * saturated

    return kernel(y) - special.logsumexp(kernel(np.arange(200_000)))


def skellam(y, mean, dispersion):
    variance = np.hypot(mean, dispersion)
    return stats.skellam.logpmf(y, (variance + mean) / 2, (variance - mean) / 2)


def exponential_logarithmic(y, scale, shape):
    """The smallest of a logarithmic number of exponential times."""
    counts = np.arange(1, 400)[:, None]
    parts = stats.logser.logpmf(counts, 1 - shape) + stats.expon.logpdf(y, scale=scale / counts)
    return special.logsumexp(parts, axis=0)


def kumaraswamy(y, left_shape, right_shape):
    slope = left_shape * y ** (left_shape - 1)
    return stats.beta(1, right_shape).logpdf(y**left_shape) + np.log(slope)


def plackett_luce(y, worth):
    ordered = worth[np.argsort(y, axis=1)]
    return np.log(ordered / np.cumsum(ordered[:, ::-1], axis=1)[:, ::-1]).sum(axis=1)


def negative_binomial(y, mean, size):
    return stats.nbinom.logpmf(y, size, size / (size + mean))


def scatter(spread, correlation):
    return np.outer(spread, spread) * correlation


def scipy(name, *order):
    """SciPy's log density, whose positional arguments are the named parameters or numbers."""
    family = getattr(stats, name)
    function = family.logpmf if isinstance(family, stats.rv_discrete) else family.logpdf
    return lambda y, **p: function(y, *(p.get(key, key) for key in order))


REAL = {"location": 0.4, "scale": 1.3}
MOMENTS = {"mean": 0.4, "variance": 1.7}
CASES = {
    "normal": (
        MOMENTS,
        lambda y, mean, variance: stats.norm.logpdf(y, mean, variance**0.5),
    ),
    "student-t": (REAL | {"df": 5.0}, scipy("t", "df", "location", "scale")),
    "skew-t": (REAL | {"skew": -0.3, "df": 5.0}, skew_t),
    "ged": (REAL | {"shape": 1.5}, scipy("gennorm", "shape", "location", "scale")),
    "laplace": (REAL, scipy("laplace", "location", "scale")),
    "asymmetric-laplace": (
        REAL | {"asymmetry": 1.6},
        scipy("laplace_asymmetric", "asymmetry", "location", "scale"),
    ),
    "quantile": (REAL | {"level": 0.3}, check_loss),
    "expectile": (REAL | {"level": 0.2}, asymmetric_squares),
    "logistic": (REAL, scipy("logistic", "location", "scale")),
    "poisson": ({"mean": 3.5}, scipy("poisson", "mean")),
    "negative-binomial": ({"mean": 6.0, "size": 3.0}, negative_binomial),
    "geometric": ({"mean": 2.5}, lambda y, mean: stats.geom.logpmf(y + 1, 1 / (1 + mean))),
    "double-poisson": ({"mean": 6.0, "precision": 0.6}, double_poisson),
    "skellam": ({"mean": -0.7, "dispersion": 2.5}, skellam),
    "bernoulli": ({"probability": 0.4}, scipy("bernoulli", "probability")),
    "binomial": ({"probability": 0.3, "trials": 12}, scipy("binom", "trials", "probability")),
    "exponential": ({"scale": 1.3}, scipy("expon", 0, "scale")),
    "gamma": ({"scale": 1.3, "shape": 2.2}, scipy("gamma", "shape", 0, "scale")),
    "weibull": ({"scale": 1.3, "shape": 1.6}, scipy("weibull_min", "shape", 0, "scale")),
    "generalized-gamma": (
        {"scale": 1.3, "shape": 1.4, "power": 1.7},
        scipy("gengamma", "shape", "power", 0, "scale"),
    ),
    "rayleigh": ({"scale": 1.3}, scipy("rayleigh", 0, "scale")),
    "burr": (
        {"scale": 1.3, "shape": 2.5, "tail": 1.6},
        scipy("burr12", "shape", "tail", 0, "scale"),
    ),
    "fisk": ({"scale": 1.3, "shape": 2.5}, scipy("fisk", "shape", 0, "scale")),
    "lomax": ({"scale": 1.3, "tail": 2.5}, scipy("lomax", "tail", 0, "scale")),
    "log-normal": (
        {"location": 0.4, "variance": 0.6},
        lambda y, location, variance: stats.lognorm.logpdf(y, variance**0.5, 0, np.exp(location)),
    ),
    "birnbaum-saunders": ({"scale": 1.3, "shape": 0.7}, scipy("fatiguelife", "shape", 0, "scale")),
    "exponential-logarithmic": ({"scale": 1.3, "shape": 0.15}, exponential_logarithmic),
    "beta": (
        {"mean": 0.35, "precision": 12.0},
        lambda y, mean, precision: stats.beta.logpdf(y, mean * precision, (1 - mean) * precision),
    ),
    "kumaraswamy": ({"left_shape": 1.8, "right_shape": 3.0}, kumaraswamy),
    "logit-normal": (
        {"location": 0.4, "variance": 0.6},
        lambda y, location, variance: (
            stats.norm.logpdf(special.logit(y), location, variance**0.5) - np.log(y * (1 - y))
        ),
    ),
    "von-mises": ({"mean": 2.8, "concentration": 3.0}, scipy("vonmises", "concentration", "mean")),
    "multivariate-normal": (
        {"mean": CENTRES, "variance": SPREADS, "correlation": CORRELATION},
        lambda y, mean, variance, correlation: stats.multivariate_normal.logpdf(
            y, mean, scatter(variance**0.5, correlation)
        ),
    ),
    "multivariate-student-t": (
        {"location": CENTRES, "scale": SPREADS, "correlation": CORRELATION, "df": 7.0},
        lambda y, location, scale, correlation, df: stats.multivariate_t.logpdf(
            y, location, scatter(scale, correlation), df
        ),
    ),
    "dirichlet": (
        {"mean": SHARES, "precision": 15.0},
        lambda y, mean, precision: stats.dirichlet.logpdf(y.T, mean * precision),
    ),
    "categorical": (
        {"probability": SHARES},
        lambda y, probability: stats.multinomial.logpmf(y, 1, probability),
    ),
    "plackett-luce": ({"worth": SHARES}, plackett_luce),
    "standardised-t": (MOMENTS | {"df": 5.0}, hansen),
    "hansen-skew-t": (MOMENTS | {"df": 5.0, "skew": -0.3}, hansen),
    "standardised-ged": (MOMENTS | {"shape": 1.5}, standardised_ged),
}


def inflated(values, reference, discrete):
    def log_density(y, inflation, **p):
        inner = np.log1p(-inflation) + reference(y, **p)
        return np.where(
            y == 0, np.logaddexp(np.log(inflation), inner if discrete else -np.inf), inner
        )

    return values | {"inflation": 0.2}, log_density


for name in densities.BY_NAME:
    if name != (inner := name.removeprefix("zero-inflated-")):
        CASES[name] = inflated(*CASES[inner], densities.BY_NAME[name]().SUPPORT.discrete)


def blank(name, varying=None, **values):
    """The family, in the case's dimension, with default values for all that is not given."""
    first = next(iter(CASES[name][0].values()))
    size = {"dimension": len(first)} if np.ndim(first) else {}
    # Like the other families with a corner, these are fitted with a fixed location.
    varying = varying or ("scale" if "level" in CASES[name][0] else None)
    return densities.BY_NAME[name](varying=varying, **size, **values)


def build(name, varying=None, **changes):
    """The family with the case's static values, and the values of all its parameters."""
    values, varying = CASES[name][0] | changes, blank(name, varying).varying
    return blank(name, varying, **{k: v for k, v in values.items() if k not in varying}), values


def unknowns(name):
    return tuple(key for key in CASES[name][0] if key not in ("trials", "level"))


def panels(edges, order=12):
    """Gauss-Legendre nodes and weights, a row for each gap between the edges."""
    nodes, weights = np.polynomial.legendre.leggauss(order)
    half = np.diff(edges)[:, None] / 2
    return edges[:-1, None] + half * (nodes + 1), half * weights


def vector_rule(name):
    """Nodes and weights that cover the support of a family of three coordinates."""
    if name == "categorical":
        return np.eye(3), np.ones(3)
    if name == "plackett-luce":
        return np.array(list(itertools.permutations([1.0, 2.0, 3.0]))), np.ones(6)
    if name == "dirichlet":
        u, weights = (a.ravel() for a in panels(np.array([0.0, 1.0]), 80))
        u, v = (a.ravel() for a in np.meshgrid(u, u))
        shares = np.stack([u, (1 - u) * v, (1 - u) * (1 - v)], axis=1)
        return shares, np.outer(weights, weights).ravel() * (1 - u)
    directions, areas = integrate.lebedev_rule(7)
    radii, widths = (a.ravel() for a in panels(np.append(0, np.geomspace(0.5, 500, 15))))
    factor = np.linalg.cholesky(scatter(SPREADS ** (0.5 if "normal" in name else 1), CORRELATION))
    nodes = (radii[:, None, None] * directions.T).reshape(-1, 3) @ factor.T + CENTRES
    return nodes, np.outer(widths * radii**2, areas).ravel() * math.prod(np.diagonal(factor))
