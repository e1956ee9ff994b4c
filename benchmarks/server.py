"""The parameter server against bare gRPC, its memory, and a job of many workers. Linux only.

python benchmarks/server.py exchange
python benchmarks/server.py crowd
"""

import argparse
import asyncio
import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measuring
import torch
from torch import nn

import gradward
from gradward._server.identity.authority import Authority
from gradward._server.identity.credentials import Credentials

CONTEXT = multiprocessing.get_context("fork")  # The parent never imports gRPC, so this is safe.
CHUNK = 1 << 20
WAIT = 600
BARE = ("mTLS, threads", "mTLS, asyncio", "plaintext, threads", "plaintext, asyncio")


def network(parameters: int) -> nn.Module:
    """Ten layers, as a model has many tensors."""
    return nn.ParameterList(torch.zeros(parameters // 10) for _ in range(10))


def prepare(folder: Path, workers: int, steps: int) -> None:
    authority = Authority.init(folder / "ca")
    authority.issue("hub", "server", folder / "hub")
    for rank in range(workers):
        authority.issue(f"w{rank}", "worker", folder / f"w{rank}")
    (folder / "job.toml").write_text(
        f'model = "none:none"\nsteps = {steps}\nworkers = {workers}\nlisten = "127.0.0.1:0"\n'
        f'deadline = {WAIT}\n[tls]\ncredentials = "hub"\nauthority = "ca"\n'
    )


def serve(folder: Path, parameters: int, out: multiprocessing.Queue) -> None:
    from gradward._server.config import read_config
    from gradward._server.runtime.server import Server
    from gradward._server.training.learner import Learner

    model = network(parameters)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for weight in model.parameters():  # The optimizer's state is part of the baseline.
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight).add_(0)
        weight.data.add_(0)
    baseline = measuring.resident_bytes()
    measuring.forget_peak()
    server, sizes = Server(read_config(folder / "job.toml"), Learner(model, optimizer)), {}

    def follow() -> None:
        while not server.job.finished:
            sizes[server.job.step] = time.monotonic(), measuring.resident_bytes()
            time.sleep(0.05)

    threading.Thread(target=follow, daemon=True).start()
    server.run(lambda address: out.put(str(address)))
    late = sum('"kind":"late"' in line for line in (folder / "runs/job/audit.jsonl").read_text().splitlines())
    out.put((measuring.peak_bytes() - baseline, sizes, len(server.job.membership.named), late))


def serve_bare(folder: Path, sizes: list[int], out: multiprocessing.Queue) -> None:
    """Takes the chunks and drops them, then sends as many that it made beforehand."""
    import grpc

    own, reply = Credentials.load(folder / "hub"), [bytes(size) for size in sizes]
    secrets = grpc.ssl_server_credentials([(own.key_pem, own.chain_pem)], own.ca_pem, True)

    def threaded(chunks, _):
        for _ in chunks:
            pass
        yield from reply

    async def awaited(_, context):
        while await context.read() is not grpc.aio.EOF:
            pass
        for chunk in reply:
            await context.write(chunk)

    def handlers(function):
        return [
            grpc.method_handlers_generic_handler("b", {"c": grpc.stream_stream_rpc_method_handler(function)})
        ]

    async def run() -> None:
        servers = (
            grpc.server(ThreadPoolExecutor(16), handlers(threaded)),
            grpc.aio.server(None, handlers(awaited)),
        )
        ports = [server.add_secure_port("127.0.0.1:0", secrets) for server in servers]
        ports += [server.add_insecure_port("127.0.0.1:0") for server in servers]
        servers[0].start()
        await servers[1].start()
        out.put(ports)
        await servers[1].wait_for_termination()

    asyncio.run(run())


def exchange_worker(folder, rank, parameters, address, ports, sizes, rounds, barrier) -> None:
    import grpc

    torch.set_num_threads(1)
    own, model = Credentials.load(folder / f"w{rank}"), network(parameters)
    secrets = grpc.ssl_channel_credentials(own.ca_pem, own.key_pem, own.chain_pem)
    channels = [grpc.secure_channel(f"127.0.0.1:{port}", secrets) for port in ports[:2]]
    channels += [grpc.insecure_channel(f"127.0.0.1:{port}") for port in ports[2:]]
    ready, generator = [bytes(size) for size in sizes], torch.Generator().manual_seed(rank)
    gradients = [torch.randn(len(weight), generator=generator) for weight in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters())

    def protected() -> None:
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        optimizer.step()

    def bare(channel) -> None:
        if sum(map(len, channel.stream_stream("/b/c")(iter(ready), timeout=WAIT))) != sum(sizes):
            raise RuntimeError("The bare transport lost bytes.")

    with gradward.connect(address, model, optimizer, credentials=own.folder) as link:
        for _ in range(rounds):
            for channel in None, *channels:
                barrier.wait(WAIT)
                protected() if channel is None else bare(channel)
                barrier.wait(WAIT)
        protected()  # The last step also saves, so it is not timed.
        if not link.finished:
            raise RuntimeError("A step was lost.")


def started(function, *arguments):
    (process := CONTEXT.Process(target=function, args=arguments, daemon=True)).start()
    return process


def exchange(folder: Path, workers: int, parameters: int, rounds: int) -> None:
    prepare(folder, workers, rounds + 2)
    size, ours, theirs, barrier = (
        4 * parameters,
        CONTEXT.Queue(),
        CONTEXT.Queue(),
        CONTEXT.Barrier(workers + 1),
    )
    sizes = [min(CHUNK, size - at) for at in range(0, size, CHUNK)]
    started(serve, folder, parameters, ours)
    started(serve_bare, folder, sizes, theirs)
    address, ports = ours.get(timeout=WAIT), theirs.get(timeout=WAIT)
    for rank in range(workers):
        started(exchange_worker, folder, rank, parameters, address, ports, sizes, rounds + 1, barrier)
    times = {name: [] for name in ("gradward", *BARE)}
    for _ in range(rounds + 1):
        for seconds in times.values():
            barrier.wait(WAIT)
            start = time.perf_counter()
            barrier.wait(WAIT)
            seconds.append(time.perf_counter() - start)
    peak = ours.get(timeout=WAIT)[0]
    middle = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    secure, plain = (min(middle[name] for name in names) for names in (BARE[:2], BARE[2:]))
    each = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in middle.items())
    note = f"{workers} workers, {parameters:,} parameters, medians of {rounds} rounds: {each}."
    measuring.heading("A step's exchange", f"{note} {measuring.machine()}.", ["", "Measured", "Target"])
    for name, value, target in (
        ("Step, over the faster bare mTLS gRPC", middle["gradward"] / secure, 1.5),
        ("Bare mTLS, over bare plaintext", secure / plain, None),
        ("Peak memory above model and optimizer, in gradients", peak / size, workers + 4),
    ):
        measuring.line([name, *measuring.against(value, target)])


def crowd_workers(folder: Path, ranks: range, address: str) -> None:
    torch.set_num_threads(1)
    truth = torch.linspace(-1, 1, 1000)

    def work(rank: int) -> None:
        model, generator = network(1000), torch.Generator().manual_seed(rank)
        optimizer = torch.optim.SGD(model.parameters())
        with gradward.connect(address, model, optimizer, credentials=folder / f"w{rank}") as link:
            while not link.finished:
                error = (
                    torch.cat([*model.parameters()]).detach() - truth + torch.randn(1000, generator=generator)
                )
                for weight, part in zip(model.parameters(), error.chunk(10), strict=True):
                    weight.grad = part
                optimizer.step()

    with ThreadPoolExecutor(len(ranks)) as pool:
        list(pool.map(work, ranks))


def crowd(folder: Path, workers: int, steps: int) -> None:
    prepare(folder, workers, steps)
    started(serve, folder, 1000, out := CONTEXT.Queue())
    address, hosts = out.get(timeout=WAIT), min(workers, 8)
    processes = [started(crowd_workers, folder, range(at, workers, hosts), address) for at in range(hosts)]
    _, sizes, named, late = out.get(timeout=10 * WAIT)
    for process in processes:
        process.join(WAIT)
    first, last = min(step for step in sizes if step >= steps // 10), max(sizes)
    columns = ["Workers", "Steps", "Seconds a step", "Late", "Named", f"Memory at the end, over step {first}"]
    failed = sum(process.exitcode != 0 for process in processes)
    note = f"1,000 parameters; the workers are threads of {hosts} processes, of which {failed} failed."
    measuring.heading("Many workers", f"{note} {measuring.machine()}.", columns)
    pace = (sizes[last][0] - sizes[first][0]) / (last - first)
    measuring.line(
        map(str, (workers, steps, f"{pace:.2f}", late, named, f"{sizes[last][1] / sizes[first][1]:.3f}"))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["exchange", "crowd"])
    parser.add_argument("--workers", type=int)
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()
    torch.optim.SGD([torch.zeros(1)])  # It imports torch's compiler: once here, not in each fork.
    with tempfile.TemporaryDirectory() as folder:
        if args.part == "exchange":
            exchange(Path(folder), args.workers or 8, args.parameters // 10 * 10, args.rounds)
        else:
            crowd(Path(folder), args.workers or 200, args.steps)


if __name__ == "__main__":
    main()
