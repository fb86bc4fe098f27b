"""A request's images are encoded on several threads at once."""

import threading

from sigmaserve.service import request_handle
from sigmaserve.service.inputs.schemas import GenerateRequest
from sigmaserve.service.outputs.metadata import read_metadata
from tests.service.test_service import run_async, start_service


@run_async
async def test_images_are_encoded_concurrently_and_returned_in_seed_order(monkeypatch):
    barrier, encode_output = threading.Barrier(2, timeout=30), request_handle.encode_output

    def encode_in_pairs(*arguments):
        barrier.wait()
        return encode_output(*arguments)

    settings = {"_MAX_PIXELS_PER_CALL": 1, "_MAX_INLINE_PIXELS": 0, "_CPU_COUNT": 2, "encode_output": encode_in_pairs}
    for name, value in settings.items():
        monkeypatch.setattr(request_handle, name, value)
    async with start_service() as service, service.submit(GenerateRequest(n=4, seed=5)) as handle:
        service.executor.finish_assigned_images()
        images = await handle.get_images()
    assert [image.seed for image in images] == [5, 6, 7, 8]
    assert [read_metadata(image.data)["parameters"]["seed"] for image in images] == [5, 6, 7, 8]
