"""Python imports this at startup in every process of a test server, so the product needs no test hooks."""

import os
import sys
import types

if os.environ.get("TEST_FAULTY_MODEL"):

    def load_model(spec, placement):
        from tests.support import faulty

        return faulty.load_model(spec.source)

    def plan_model(spec, placement):
        """Each model takes 1 GB."""
        return types.SimpleNamespace(is_offloaded=(len(placement.loaded) + 1) * 1e9 > (placement.memory_budget or 1e99))

    # The worker imports both functions from this module.
    loader = types.ModuleType("sigmaserve_models.loader.load")
    loader.load_model, loader.plan_model = load_model, plan_model
    sys.modules[loader.__name__] = loader

if log_path := os.environ.get("TEST_RECORD_CONNECTIONS"):

    def reject_connections(event, arguments):
        if event == "socket.connect" or (event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1"):
            with open(log_path, "a") as file:  # noqa: PTH123
                file.write(f"{event} {arguments}\n")
            raise OSError("this test forbids outbound connections")

    sys.addaudithook(reject_connections)
