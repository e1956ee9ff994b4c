"""A real server on loopback, in a thread of the test, with its own CA."""

import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import nn

import gradward
from gradward._server.config import read_config
from gradward._server.identity.authority import Authority
from gradward._server.runtime.server import Server
from gradward._server.training.learner import Learner
from gradward._server.worker.client import Client

WAIT = 60
TRUTH = torch.linspace(-1, 1, 8)


def network():
    model = nn.Linear(8, 1)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    return model


def parts(make=network, lr=0.1, **more):
    model = make()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5), **more}


def loss_on(model, name, step, size=32):
    generator = torch.Generator().manual_seed(step * 1000 + sum(name.encode()))
    x = torch.randn(size, 8, generator=generator)
    return (model(x).squeeze(1) - x @ TRUTH - 0.3 * torch.randn(size, generator=generator)).square().mean()


def until(condition):
    deadline = time.monotonic() + WAIT
    while not (found := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.005)
    return found


def together(*functions, wait=2 * WAIT):
    pool = ThreadPoolExecutor(len(functions))
    try:
        return [future.result(wait) for future in [pool.submit(function) for function in functions]]
    finally:
        pool.shutdown(wait=False)


def toml(values, prefix=""):
    tables = {key: value for key, value in values.items() if isinstance(value, dict)}
    lines = [f"{json.dumps(key)} = {json.dumps(value)}" for key, value in values.items() if key not in tables]
    return "\n".join([*lines, *(f"[{prefix}{k}]\n{toml(v, f'{prefix}{k}.')}" for k, v in tables.items()), ""])


class Site:
    """A folder with a CA, and whatever servers and workers are started from it."""

    def __init__(self, folder):
        self.folder, self.authority = folder, Authority.init(folder / "ca")
        self.run_dir, self.address, self.server = folder / "runs" / "job", "127.0.0.1:0", None
        self.events = []

    def credentials(self, name, role="worker", **options):
        if not (self.folder / name).exists():
            self.authority.issue(name, role, self.folder / name, **options)
        return self.folder / name

    def write(self, **settings):
        self.credentials("server", "server")
        tls = {"credentials": "server", "authority": "ca"}
        values = {"model": "job:make", "steps": 10, "workers": 3, "listen": self.address, "tls": tls}
        (path := self.folder / "job.toml").write_text(toml(values | settings))
        return path

    @contextlib.contextmanager
    def serving(self, made=None, **settings):
        """It listens on the same port each time."""
        config = replace(read_config(self.write(**settings)), listeners=(self.events.append,))
        self.server = server = Server(config, Learner(**(made or parts())))
        addresses, pool = [], ThreadPoolExecutor(1)
        running = pool.submit(server.run, addresses.append)
        until(lambda: addresses or (running.done() and running.result()))
        self.address = str(addresses[0])
        try:
            yield server.job
        finally:
            with contextlib.suppress(RuntimeError):  # It has ended by itself.
                server.stop()
            running.result(WAIT)
            pool.shutdown()

    def connect(self, name, make=network, address=None, lr=0.1, **options):
        model = make()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        options = {"credentials": self.credentials(name), "timeout": WAIT} | options
        return gradward.connect(address or self.address, model, optimizer, **options), model, optimizer

    def worker(self, name, each_step=None, stop_at=None, **options):
        """A function that trains, and returns the model. `each_step` sees the link and the gradients."""
        self.credentials(name)

        def train():
            link, model, optimizer = self.connect(name, **options)
            with link:
                while not link.finished and (stop_at is None or link.step < stop_at):
                    loss = loss_on(model, name, link.step)
                    loss.backward()
                    link.observe(loss)
                    if each_step:
                        each_step(link, model)
                    optimizer.step()
                    optimizer.zero_grad()
            return model

        return train

    def workers(self, count, **options):
        return [self.worker(f"w{at}", **options) for at in range(count)]

    def client(self, name, role="worker"):
        return contextlib.closing(Client(self.address, self.credentials(name, role), role))

    def records(self, *kinds):
        """From the audit log, which must be closed."""
        lines = map(json.loads, (self.run_dir / "audit.jsonl").read_text().splitlines())
        return [record for record in lines if record["kind"] in kinds]

    def heard(self, kind):
        return [event for event in self.events if event.kind == kind]
