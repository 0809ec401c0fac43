# Every public name. `__init__.py` reads this list, and imports each name when it is first used.

from scorefilt_jax import bellman as bellman
from scorefilt_jax import bounds as bounds
from scorefilt_jax import densities as densities
from scorefilt_jax import experiments as experiments
from scorefilt_jax import forecasting as forecasting
from scorefilt_jax import io as io
from scorefilt_jax import kalman as kalman
from scorefilt_jax import plots as plots
from scorefilt_jax import robust as robust
from scorefilt_jax import solvers as solvers
from scorefilt_jax import tracks as tracks
from scorefilt_jax import volatility as volatility
from scorefilt_jax._core import constraints as constraints
from scorefilt_jax._core.model import Model as Model
from scorefilt_jax._core.model import parameter as parameter
from scorefilt_jax._core.status import ConvergenceWarning as ConvergenceWarning
from scorefilt_jax._core.status import Status as Status
from scorefilt_jax._host.verbs import filter as filter
from scorefilt_jax._host.verbs import log_likelihood as log_likelihood
from scorefilt_jax._host.verbs import simulate as simulate
from scorefilt_jax._host.verbs import smooth as smooth
from scorefilt_jax.fitting import Fit as Fit
from scorefilt_jax.fitting import filter_many as filter_many
from scorefilt_jax.fitting import fit as fit
from scorefilt_jax.fitting import fit_many as fit_many
from scorefilt_jax.fitting import losses as losses
from scorefilt_jax.fitting.tuning import tune as tune
from scorefilt_jax.fitting.view import Unconstrained as Unconstrained
from scorefilt_jax.fitting.view import unconstrained as unconstrained
from scorefilt_jax.forecasting import forecast as forecast
from scorefilt_jax.io.saved import load as load
from scorefilt_jax.io.saved import resume as resume
from scorefilt_jax.io.saved import save as save
from scorefilt_jax.score import Explicit as Explicit
from scorefilt_jax.score import Implicit as Implicit
from scorefilt_jax.score import KalmanRate as KalmanRate
from scorefilt_jax.score import NetworkRate as NetworkRate
from scorefilt_jax.score import RateRule as RateRule
from scorefilt_jax.score import ScoreFilter as ScoreFilter

__version__: str
