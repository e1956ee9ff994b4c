"""Flower's own simulation runtime, with a thread in place of Ray to call the ClientApp.

The SuperLink's state, the grid, the node ids and the messages' checks are Flower's. It opens no socket.
"""

import logging
import sys
from types import SimpleNamespace
from unittest import mock

from flwr.common.serde import message_from_proto, message_to_proto
from flwr.server.superlink.fleet.vce import vce_api
from flwr.server.superlink.fleet.vce.backend import Backend
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from flwr.supercore import telemetry

POLL = 0.01  # Flower's 0.1 s, twice a round, would be nearly all of a run.


class OneThread(Backend):
    num_workers = 1

    def build(self, app_fn):
        self._app = app_fn()

    def is_worker_idle(self):
        return True

    def terminate(self):
        self._app = None

    def process_message(self, message, context):
        return _carried(self._app(_carried(message), context)), context


def simulate(main, client_app, nodes):
    """Run `main(grid, context)` as a ServerApp, and return what it returns."""
    server_app, results, deliver = ServerApp(), [], vce_api.add_messages_to_queue

    @server_app.main()
    def _(grid, context):
        grid.pull_interval = POLL
        results.append(main(grid, context))

    def deliver_sooner(state, queue, mapping, stop):
        deliver(state, queue, mapping, SimpleNamespace(is_set=stop.is_set, wait=lambda _: stop.wait(POLL)))

    backend, log = f"{vce_api.__package__}.backend.raybackend", logging.getLogger("flwr")
    level, sys.modules[backend] = log.level, SimpleNamespace(RayBackend=OneThread)
    log.setLevel(logging.ERROR)
    try:
        with (
            mock.patch.object(telemetry, "FLWR_TELEMETRY_ENABLED", "0"),
            mock.patch.object(vce_api, "add_messages_to_queue", deliver_sooner),
        ):
            run_simulation(server_app, client_app, nodes, backend_name="thread")
    finally:
        log.setLevel(level)
        del sys.modules[backend]
    (result,) = results
    return result


def _carried(message):
    return message_from_proto(message_to_proto(message))
