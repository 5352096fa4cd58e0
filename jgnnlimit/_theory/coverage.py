"""What the theory covers, and where to turn for the rest."""

from jgnnlimit._distributions.base import Distribution
from jgnnlimit._distributions.distributions import Density, PushForward
from jgnnlimit._distributions.mixtures import Mixture, Normal
from jgnnlimit._limits.setup import Setup
from jgnnlimit._models.models import Model, RandomGraphModel
from jgnnlimit._models.point_clouds import PointCloud
from jgnnlimit._reductions.offers import offers

SIMULATE = 'measure with required_size(..., method="simulation") or convergence_study'


def model_of(lim: Setup) -> Model:
    if not isinstance(lim, Setup):
        raise TypeError(f"lim must be the result of limit(net, model, signal), got {type(lim).__name__}")
    return lim.model


def check_random(model: object, function: str) -> RandomGraphModel:
    """Return the model if it draws nodes and edges independently. `function` names the caller in the error."""
    if not isinstance(model, RandomGraphModel):
        raise ValueError(f"{function} covers a RandomGraphModel, not a {type(model).__name__}; {SIMULATE}")
    if isinstance(model, PointCloud) and model.max_neighbors is not None:
        raise ValueError(f"{function} does not cover max_neighbors=; see what the cap costs with convergence_study")
    if isinstance(model, PointCloud) and model.radius is None:
        raise ValueError(
            f"{function} does not cover nearest neighbours, as their edges depend on each other; {SIMULATE}"
        )
    return model


def check_weighted(model: object, function: str) -> RandomGraphModel:
    """Return the model if its graphs are complete and weighted, as in the paper."""
    model = check_random(model, function)
    if model.edges is not None:
        raise ValueError(f"{function} covers complete weighted graphs, not Bernoulli edges or clouds; {SIMULATE}")
    return model


def has_tails(distribution: Distribution) -> bool:
    """Whether the distribution is made from a `Normal`."""
    if offers(distribution, Mixture):
        return any(map(has_tails, distribution.parts))
    if offers(distribution, Density) or offers(distribution, PushForward):
        return has_tails(distribution.base)
    return offers(distribution, Normal)
