"""The hang timeout and the out-of-memory error account for reference images."""

from dataclasses import replace

import numpy as np
import pytest

from sigmaserve.engine.request import to_request_failure
from sigmaserve.executor.multiprocess import get_step_timeout
from sigmaserve.protocol import EngineRequest
from sigmaserve_models.info import ImageInputs
from sigmaserve_models.references import ReferenceRule
from tests.service.test_inputs import make_served_model


@pytest.mark.parametrize(("reference_count", "expected_seconds"), [(0, 32), (4, 128), (10, 392)])
def test_step_timeout_covers_the_maximum_number_of_references(reference_count, expected_seconds):
    model = make_served_model("epsilon")
    rule = ReferenceRule(8, area=model.info.width * model.info.height) if reference_count else None
    info = replace(model.info, max_reference_images=reference_count, reference_rule=rule)
    assert get_step_timeout(replace(model, info=info, max_step_seconds=1)) == expected_seconds


def test_out_of_memory_error_names_reference_images():
    inputs = ImageInputs(16, 8, references=(np.zeros((8, 8, 3), np.uint8),) * 3)
    failure = to_request_failure(MemoryError(), EngineRequest("request", "model", None, 0, inputs))
    assert failure.message == "One image with width=16, height=8 and 3 in reference_images exceeds the device's memory."
