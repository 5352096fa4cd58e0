"""The paper's theorems as numbers: rates, proved bounds, measured assumptions, and a prediction of the MAE."""

from jgnnlimit._sizing.required_size import required_size
from jgnnlimit._theory.assumptions import Assumptions, measure_assumptions
from jgnnlimit._theory.bound.constants import Constants
from jgnnlimit._theory.bound.proof import mae_bound
from jgnnlimit._theory.paper import (
    VolumeRetention,
    bounded_difference_rate,
    estimate_volume_retention,
    max_rate,
    multiset_distance,
    sample_max_bound,
    volume_retention,
)
from jgnnlimit._theory.predict.prediction import predict_mae

__all__ = [
    "Assumptions",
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
