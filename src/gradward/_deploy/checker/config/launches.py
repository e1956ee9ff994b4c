"""Works out how a job is launched, from the flags of torchrun and its like and from environment variables."""

import re
from collections.abc import Mapping

from gradward._deploy.checker.addresses import check_download, is_remote
from gradward._deploy.checker.config.shell import Flags, parse_count
from gradward._deploy.checker.context import CheckContext, Launch, Setting, in_tests
from gradward._deploy.checker.findings import Location
from gradward._deploy.checker.sources import SourceFile

_TORCHRUN = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed"}
_MPI = {"mpirun", "mpiexec", "horovodrun"}
_STORES = ("--rdzv-endpoint", "--master-addr", "--main-process-ip")
_URLS = ("--dist-url", "--init-method")

_TRUE = ("1", "y", "yes", "true", "on")
_JOB_VARIABLES = re.compile(
    r"(NCCL|GLOO|MASTER|TORCH_FORCE|PET)_\w+|GRADWARD_MODE|TORCHELASTIC_RUN_ID|FI_PROVIDER|(LOCAL_)?WORLD_SIZE|SLURM_(NNODES|NTASKS)"
    r"|PYTHONHTTPSVERIFY|CURL_CA_BUNDLE|HF_ENDPOINT|\w*TRUST_REMOTE_CODE"
)
_DOWNLOADS = re.compile(
    r"HF_ENDPOINT|\w*INDEX_URL|\w*(DATA|MODEL|WEIGHTS|CHECKPOINT|S3)\w*_(URL|URI|ENDPOINT)"
)
_LINE = re.compile(r"""\s*(?:export\s+)?([A-Za-z_][\w.]{0,200})\s*[=:]\s*(?:"([^"]*)"|'([^']*)'|(.*))""")


def launch_of(
    words: list[str], location: Location, variables: Mapping[str, Setting], slurm: Flags
) -> Launch | None:
    """The launch that a command makes, if it is a launcher's. `slurm` has the script's #SBATCH lines."""
    names = [word.rpartition("/")[2] for word in words]
    known = (*_TORCHRUN, *_MPI, "accelerate")
    start = next((at for at, name in enumerate(names) if name in known), None)
    if start is not None and names[start] == "accelerate" and names[start + 1 : start + 2] != ["launch"]:
        start = None
    every = Flags(words)
    if start is None and "srun" not in names and not every.has(*_URLS):
        return None
    launch = Launch(location, variables=dict(variables))
    if "srun" in names:
        slurm = Flags([*words[names.index("srun") : start], *(f"{k}={v}" for k, v in slurm.pairs)])
    allotted = slurm.get("--nodes", "-N")
    if start is not None:
        script = next((at for at in range(start, len(words)) if words[at].endswith(".py")), len(words))
        _from_flags(launch, names[start], Flags(words[start:script]), allotted)
    elif "srun" in names and any(re.fullmatch(r"python[\d.]*|.*\.py", name) for name in names):
        launch.nodes, launch.per_node = parse_count(allotted), parse_count(slurm.get("--ntasks-per-node"))
        launch.total = parse_count(slurm.get("--ntasks", "-n"))
        if (launch.total or launch.per_node or 1) == 1 and (launch.nodes or 1) == 1:
            return None
    elif not every.has(*_URLS):  # Some other use of srun.
        return None
    if url := every.get(*_URLS):
        launch.store = Setting(url, location)
        launch.multi_node |= url.startswith("tcp://") and is_remote(url)
    backend = (every.get("--backend", "--dist-backend", "--ddp-backend") or "").lower()
    launch.backend = backend if backend in ("nccl", "gloo", "mpi") else None
    return launch


def _from_flags(launch: Launch, program: str, flags: Flags, allotted: str | None) -> None:
    nodes = flags.get("--nnodes", "--num-nodes", "--num-machines") or launch.value("PET_NNODES") or None
    launch.torchrun = program not in _MPI
    hosts = flags.get("--hostfile", "-hostfile", "--machinefile", "-machinefile", "--host", "-host", "-H")
    launch.nodes = parse_count(nodes) or parse_count(allotted)
    launch.per_node = parse_count(
        flags.get("--nproc-per-node", "--num-gpus", "--npernode", "-npernode", "-ppn")
    )
    launch.total = parse_count(
        flags.get("--num-processes", *(("-np", "-n", "--np") if program in _MPI else ()))
    )
    if port := flags.get("--master-port"):
        launch.variables["MASTER_PORT"] = Setting(port, launch.location)
    if store := flags.get(*_STORES):
        launch.store = Setting(store, launch.location)
    if flags.has("--standalone"):
        launch.nodes, launch.store = 1, Setting("localhost", launch.location)
    elif nodes is None and hosts is None and program in _TORCHRUN:
        launch.nodes = None if flags.hidden else 1
    elif hosts is not None:
        launch.multi_node = not re.fullmatch(r"((localhost|127\.0\.0\.1)(:\d+)?,?)+", hosts)
    else:
        # A node count from a variable, or an elastic range, means that the job is meant to span machines.
        launch.multi_node = (
            nodes is not None and not re.fullmatch(r"1([:-]1)?", nodes) and parse_count(allotted) != 1
        )


def check_variable(context: CheckContext, name: str, setting: Setting) -> None:
    """Report an environment variable that weakens the job."""
    value, location = setting.value.strip().lower(), setting.location
    where = "" if location.file else " in this environment"
    if name == "GRADWARD_MODE" and value in ("off", "watch"):
        message = f"GRADWARD_MODE is {value}{where}, so bad gradients count in full."
        context.add("guard-off", "high", location, message, "Unset GRADWARD_MODE.")
    elif name == "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" and value in _TRUE:
        message = f"{name} is set{where}, so torch.load runs code from files, in libraries too."
        context.add("torch-load", "high", location, message, f"Unset {name}.")
    elif name.endswith("TRUST_REMOTE_CODE") and value in _TRUE:
        context.add("remote-code", "high", location, f"{name} is set{where}, so a hub's code is run unasked.")
    elif (name, value) in (("PYTHONHTTPSVERIFY", "0"), ("CURL_CA_BUNDLE", "")) or (
        name in ("GIT_SSL_NO_VERIFY", "PIP_TRUSTED_HOST", "UV_INSECURE_HOST") and value
    ):
        context.add("tls-verification-off", "high", location, f"{name}{where} turns certificate checks off.")
    elif _DOWNLOADS.fullmatch(name):
        check_download(context, setting.value, location)
    elif name in ("GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY", "GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT"):
        context.key_paths.append(context.root / setting.value)


def read_environment(context: CheckContext, environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if _JOB_VARIABLES.fullmatch(name):
            context.environment[name] = setting = Setting(value, Location())
            check_variable(context, name, setting)


def read_dotenv(context: CheckContext, source: SourceFile, text: str) -> None:
    from_here: dict[str, Setting] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if found := _LINE.match(line):
            value = found[2] or found[3] or re.split(r"(?:^|\s)#", found[4] or "")[0].strip()
            from_here[found[1]] = Setting(value, Location(source.name, number))
    for name, setting in from_here.items():
        check_variable(context, name, setting)
    if source.name == ".env":  # Compose and python-dotenv read this one unasked.
        context.environment = from_here | context.environment
    imply_launch(context, source.name, from_here)


def imply_launch(
    context: CheckContext, file: str, variables: Mapping[str, Setting], nodes: int | None = None
) -> None:
    """Record a launch for a file that has no launcher, but sets the variables of a rendezvous."""
    for name in "MASTER_ADDR", "PET_MASTER_ADDR", "GLOO_DEVICE_TRANSPORT", "WORLD_SIZE":
        if name in variables and variables[name].location.file == file:
            context.launches.append(
                Launch(variables[name].location, nodes, variables=dict(variables), implied=True)
            )
            return


def resolve_launches(context: CheckContext) -> None:
    """Reduce `context.launches` to those of the job itself, each with its variables, store and size."""
    launches = [
        launch
        for launch in context.launches
        if not in_tests(launch.location.file)
        and not (launch.implied and launch.location.file in context.sourced)
    ]
    for store in context.stores:
        if store.value.startswith("tcp://"):
            launches.append(Launch(store.location, store=store, implied=True))
    inherited = {"MASTER_ADDR", "WORLD_SIZE"} & context.environment.keys()
    if context.process_groups and (
        not launches or (inherited and all(each.location.file for each in launches))
    ):
        launches.append(Launch(context.process_groups[0].location, implied=True))
    for launch in launches:
        launch.variables = context.environment | launch.variables
        launch.store = (
            launch.store or launch.variables.get("PET_MASTER_ADDR") or launch.variables.get("MASTER_ADDR")
        )
        if launch.implied:
            launch.total = launch.total or parse_count(launch.value("WORLD_SIZE"))
            launch.nodes = launch.nodes or parse_count(
                launch.value("PET_NNODES") or launch.value("SLURM_NNODES")
            )
        if (
            launch.nodes is None
            and launch.store
            and not launch.store.value.startswith(("file:", "none", "env:"))
        ):
            launch.multi_node |= is_remote(launch.store.value)
    context.launches = launches
