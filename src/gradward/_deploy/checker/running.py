"""Reads the backend, the store and the guards of the job that this process is part of."""

import gc
import sys
from typing import Any

from gradward._base.text import plural
from gradward._deploy.checker.config.shell import parse_count
from gradward._deploy.checker.context import CheckContext, GuardConfig, Launch, Setting
from gradward._deploy.checker.findings import Location

_HERE = Location()


def read_job(context: CheckContext) -> dict[str, Any] | None:
    """Replaces what the files say about the launch. None if no process group has been started."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    from gradward._base.torch_compat import default_store  # Only now is torch sure to be loaded.

    n, backend = dist.get_world_size(), str(dist.get_backend_config())
    store = Setting(_address(default_store()), _HERE)
    launch = Launch(_HERE, total=n, store=store, backend=backend, variables=dict(context.environment))
    each = parse_count(launch.value("LOCAL_WORLD_SIZE"))
    launch.nodes = 1 if n == 1 else -(-n // each) if each else parse_count(launch.value("SLURM_NNODES"))
    launch.torchrun = "TORCHELASTIC_RUN_ID" in launch.variables
    context.launches, context.stores, context.process_groups = [launch], [], [Setting(backend, _HERE)]

    summaries, bare = _guards()
    context.guards = []
    for summary in summaries:
        topology = "ring" if summary["topology"] in ("ddp", "fsdp", "none") else summary["topology"]
        rule, verify = summary["rule"], summary["mode"] == "verified"
        context.guards.append(GuardConfig(_HERE, topology, rule, summary["f"], n, verify=verify))
        if summary["mode"] in ("off", "watch") or rule == "mean":
            how = (
                "has the rule mean"
                if summary["mode"] not in ("off", "watch")
                else f"is in mode {summary['mode']}"
            )
            context.add(
                "guard-off", "high", _HERE, f"The running guard {how}, so bad gradients count in full."
            )
        elif summary["mode"] == "waiting":
            context.skip("The trainer's guard", "it starts with the training")
        elif n > 1 and not summary["tolerance_left"]:
            message = f"With {plural(n, 'worker')}, the running guard withstands no further bad one."
            context.add("no-tolerance", "medium", _HERE, message)
    if n > 1 and (bare or not summaries):
        what = f"{plural(bare, 'DDP model')} in this process" if bare else "This process"
        message = (
            f"{what} ha{'ve' if bare > 1 else 's'} no guard, so one bad worker of {n} decides the update."
        )
        context.add("undefended-reduction", "high", _HERE, message)
    modes = sorted({summary["mode"] for summary in summaries})
    return {"backend": backend, "workers": n, "store": store.value, "guards": modes}


def _address(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return f"tcp://{f'[{store.host}]' if ':' in store.host else store.host}:{store.port}"
    return f"file://{store.path}" if hasattr(store, "path") else "none"


def _guards() -> tuple[list[dict[str, Any]], int]:
    """Each guard's summary, and the number of DDP models that have none."""
    from torch.nn.parallel import DistributedDataParallel

    from gradward._distributed import is_protected, running_guards

    gc.collect()  # Otherwise a model that is no longer referenced would count.
    # `type`, since `isinstance` asks a lazy proxy for its class, which may load it.
    models = [each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)]
    return running_guards(), sum(not is_protected(model) for model in models)
