"""What torchrun and its like are told."""

import re
from collections.abc import Mapping

from gradward._deploy.posture.addresses import is_remote
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.launch.flags import Flags, count
from gradward._deploy.posture.survey import Launch, Setting

_TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed"}
_MPI = {"mpirun", "mpiexec", "horovodrun"}
_STORES = ("--rdzv-endpoint", "--master-addr", "--main-process-ip")
_URLS = ("--dist-url", "--init-method")


def launch_of(
    words: list[str], place: Place, variables: Mapping[str, Setting], slurm: Flags
) -> Launch | None:
    """`slurm` has the script's #SBATCH lines."""
    names = [word.rpartition("/")[2] for word in words]
    known = (*_TORCHRUN, *_MPI, "accelerate")
    start = next((at for at, name in enumerate(names) if name in known), None)
    if start is not None and names[start] == "accelerate" and names[start + 1 : start + 2] != ["launch"]:
        start = None
    every = Flags(words)
    if start is None and "srun" not in names and not every.has(*_URLS):
        return None
    launch = Launch(place, variables=dict(variables))
    if "srun" in names:
        slurm = Flags([*words[names.index("srun") : start], *(f"{k}={v}" for k, v in slurm.pairs)])
    allotted = slurm.get("--nodes", "-N")
    if start is not None:
        script = next((at for at in range(start, len(words)) if words[at].endswith(".py")), len(words))
        _from_flags(launch, names[start], Flags(words[start:script]), allotted)
    elif "srun" in names and any(re.fullmatch(r"python[\d.]*|.*\.py", name) for name in names):
        launch.nodes, launch.each = count(allotted), count(slurm.get("--ntasks-per-node"))
        launch.total = count(slurm.get("--ntasks", "-n"))
        if (launch.total or launch.each or 1) == 1 and (launch.nodes or 1) == 1:
            return None
    elif not every.has(*_URLS):  # Some other use of srun.
        return None
    if url := every.get(*_URLS):
        launch.store = Setting(url, place)
        launch.spread |= url.startswith("tcp://") and is_remote(url)
    backend = (every.get("--backend", "--dist-backend", "--ddp-backend") or "").lower()
    launch.backend = backend if backend in ("nccl", "gloo", "mpi") else None
    return launch


def _from_flags(launch: Launch, program: str, flags: Flags, allotted: str | None) -> None:
    nodes = flags.get("--nnodes", "--num-nodes", "--num-machines") or launch.value("PET_NNODES") or None
    launch.torchrun = program not in _MPI
    hosts = flags.get("--hostfile", "-hostfile", "--machinefile", "-machinefile", "--host", "-host", "-H")
    launch.nodes = count(nodes) or count(allotted)
    launch.each = count(flags.get("--nproc-per-node", "--num-gpus", "--npernode", "-npernode", "-ppn"))
    launch.total = count(flags.get("--num-processes", *(("-np", "-n", "--np") if program in _MPI else ())))
    if port := flags.get("--master-port"):
        launch.variables["MASTER_PORT"] = Setting(port, launch.place)
    if store := flags.get(*_STORES):
        launch.store = Setting(store, launch.place)
    if flags.has("--standalone"):
        launch.nodes, launch.store = 1, Setting("localhost", launch.place)
    elif nodes is None and hosts is None and program in _TORCHRUN:
        launch.nodes = None if flags.hidden else 1
    elif hosts is not None:
        launch.spread = not re.fullmatch(r"((localhost|127\.0\.0\.1)(:\d+)?,?)+", hosts)
    else:
        # A number that comes from elsewhere, or a range, is there to span machines.
        launch.spread = nodes is not None and not re.fullmatch(r"1([:-]1)?", nodes) and count(allotted) != 1
