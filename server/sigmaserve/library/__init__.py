"""The Python API."""

from sigmaserve.errors import ApiError
from sigmaserve.library.generation import Trajectory
from sigmaserve.library.studio import Studio, settings_of
from sigmaserve_models.families.custom import OwnNetwork
from sigmaserve_models.spec import ModelSpec
from sigmaserve_models.utils.errors import SetupError

__all__ = ["ApiError", "ModelSpec", "OwnNetwork", "SetupError", "Studio", "Trajectory", "settings_of"]
