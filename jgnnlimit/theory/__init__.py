"""The paper's theorems as numbers: rates, proved bounds, measured assumptions, and a prediction of the MAE."""

from jgnnlimit.theory._assumptions import measure_assumptions
from jgnnlimit.theory._bounds import mae_bound
from jgnnlimit.theory._constants import Constants
from jgnnlimit.theory._paper import (
    VolumeRetention,
    bounded_difference_rate,
    estimate_volume_retention,
    max_rate,
    multiset_distance,
    sample_max_bound,
    volume_retention,
)
from jgnnlimit.theory._prediction import predict_mae
from jgnnlimit.theory._sizes import required_size

__all__ = [
    "Constants",
    "VolumeRetention",
    "bounded_difference_rate",
    "estimate_volume_retention",
    "mae_bound",
    "max_rate",
    "measure_assumptions",
    "multiset_distance",
    "predict_mae",
    "required_size",
    "sample_max_bound",
    "volume_retention",
]
