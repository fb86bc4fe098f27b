"""A worker's engine loop and model loader on threads of the test process."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

from sigmaserve.engine import Engine
from sigmaserve.engine.model_loader import ModelLoader
from sigmaserve.protocol import AddRequest, LoadModel, SampleFinished, UnloadModel
from sigmaserve.worker import EngineLoop, Inbox
from sigmaserve_models.spec import ModelSpec
from testing.engines import make_request

_TIMEOUT_SECONDS = 300


class ThreadedWorker:
    def __init__(self, backend):
        self.engine = Engine(backend.create_runner)
        self._inbox, self._events, self._results = Inbox(), queue.SimpleQueue(), queue.SimpleQueue()
        self._loader = ModelLoader(self.engine, backend, self._inbox.put)
        loop = EngineLoop(self.engine, self._inbox, self._receive_output, self._loader)
        self._thread = threading.Thread(target=loop.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._loader.submit(None)
        self._inbox.put(None)
        self._thread.join()

    def run_command(self, command):
        self._inbox.put(command)
        return self._results.get(timeout=_TIMEOUT_SECONDS)

    def load_model(self, name, source):
        assert self.run_command(LoadModel(name, ModelSpec(str(source)))).error is None

    def unload_model(self, name):
        assert self.run_command(UnloadModel(name)).error is None

    def generate(self, **fields):
        """Return one image as [1, height, width, channels]. Only one thread at a time may call this."""
        self._inbox.put(AddRequest(make_request(self.engine, **fields), [0]))
        event = self._events.get(timeout=_TIMEOUT_SECONDS)
        assert isinstance(event, SampleFinished), event
        return event.pixels[None]

    @contextlib.contextmanager
    def generate_continuously(self, requests):
        """Repeat `requests` until the block exits. Yield the growing list of each one's images."""
        images, stopped = [[] for _ in requests], threading.Event()

        def repeat_requests():
            while not stopped.is_set():
                for results, fields in zip(images, requests, strict=True):
                    results.append(self.generate(**fields))

        with ThreadPoolExecutor(1) as thread_pool:
            future = thread_pool.submit(repeat_requests)
            try:
                yield images
            finally:
                stopped.set()
        future.result()

    def _receive_output(self, output):
        for event in output.events:
            self._events.put(event)
        for result in output.command_results:
            self._results.put(result)
