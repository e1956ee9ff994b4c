"""Checks how the code trains: gradient averaging that no guard covers, and predictable sharding."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gradward._deploy.checker.context import UNKNOWN, CheckContext, GuardConfig, Launch, Setting, in_tests
from gradward._deploy.checker.findings import Location, Severity
from gradward._deploy.checker.python.calls import Call, location_of
from gradward._deploy.checker.python.symbols import SymbolTable, last_name
from gradward._deploy.checker.python.values import Composite, Ref

_TRAINER_FIX = "Call gradward.protect(trainer) on every rank, before training starts."
_FABRIC_FIX = "Call gradward.protect(model, optimizer) on every rank, after fabric.setup()."
_OTHER_FIX = (
    "gradward cannot guard this. Train with DDP or FSDP2, and call gradward.protect(model, optimizer)."
)
_FLOWER_FIX = "Wrap the strategy in gradward.flower.Guarded."
_DDP = re.compile(
    r"torch\.(nn\.parallel\.(distributed\.)?DistributedDataParallel|distributed\..*\.replicate)"
)
_FSDP2 = re.compile(r"torch\.distributed\..*\.fully_shard")
_LIGHTNING = re.compile(r"lightning\.((trainer\.)*Trainer|(fabric\.)?Fabric)")
_TRAINER = re.compile(r"(transformers|trl)\.(\w+\.)*\w*Trainer")
_PREPARE = re.compile(r"accelerate\.(accelerator\.)?Accelerator\(\)\.prepare(_model)?")
_FLAT = re.compile(
    r"torch\.distributed\..*\.FullyShardedDataParallel|deepspeed\.initialize"
    r"|megatron\.core\..*\.DistributedDataParallel"
)
_OTHER = re.compile(
    r"horovod\.\w+\.DistributedOptimizer|(apex|megatron|fairscale)\..*\.\w*DataParallel"
    r"|ray\.train\.torch\.prepare_model"
    r"|opacus\..*\.\w*DistributedDataParallel"
)
_FLOWER = re.compile(r"flwr\.server(app)?\.strategy\.(\w+\.)?Fed(AvgM?|Prox|Adam|Adagrad|Yogi)")
_GUARDED = re.compile(r"gradward\.flower\.Guarded")
_SUMS = re.compile(
    r"torch\.distributed\.(all_reduce|reduce|reduce_scatter)(_\w+)?|horovod\.torch\.allreduce_?"
)
_GATHERS = re.compile(r"torch\.distributed\.(all_)?gather(_into_tensor)?")
_GRADIENT = re.compile(
    r"((main|flat\w*|local|avg)_)?grad(ient)?s?(_(buf(fer)?|bucket|data|flat|tensor|vec(tor)?))?"
)
_PROTECT, _CONNECT = re.compile(r"gradward\.protect"), re.compile(r"gradward\.connect")
_INIT = re.compile(r"torch\.distributed\.init_process_group|deepspeed\.init_distributed")
_STORE = re.compile(r"torch\.distributed\.(TCPStore|FileStore)")
_SPAWN = re.compile(r"torch\.multiprocessing\.(spawn\.)?(spawn|start_processes)")
_UNWRAPPED = re.compile(r"torch\.nn\.[A-Z]\w*\(\)(\.(to|cuda|cpu|train)\(\))*")
_TRAINS = {"backward", "step", "fit", "train", "optim"}
_MPI = re.compile(r"mpi4py\.MPI\..*|horovod\.torch\.init")
_SAMPLER = re.compile(
    r"torch\.utils\.data\.(distributed\.)?DistributedSampler|datasets\.distributed\.split_dataset_by_node"
)
_SECRET = re.compile(r"(secrets\.\w+|os\.urandom|int\.from_bytes|random\.SystemRandom\(\)\.\w+)\(\)")
_RANK, _SIZE = re.compile(r"rank|process_index", re.I), re.compile(r"world|replicas|num_proc|size", re.I)

_BY_POSITION = "Samples are assigned by position, so poison can be aimed at one rank."


@dataclass(frozen=True)
class Reduction:
    """A place where gradients are averaged across ranks, such as the construction of a DDP model."""

    location: Location
    what: str
    function: str | None
    fix: str | None = None
    certain: bool = True  # Otherwise it is distributed only if it is launched so.
    traceable: bool = False  # What the call returns is what `protect` must be given.


@dataclass(frozen=True)
class GuardCall:
    """A call that adds a guard, with what is known of the model that it is given."""

    function: str | None
    made: set[Location] | None  # The calls that may have made its model, if all are known.
    unwrapped: bool = False  # Its model is a plain module, which only FSDP2 distributes in place.


@dataclass
class ModuleSummary:
    """What is kept of a module once its syntax tree is dropped: its imports, reductions and guards."""

    imports: set[str] = field(default_factory=set)  # The project's files.
    used: set[str] = field(default_factory=set)
    reductions: list[Reduction] = field(default_factory=list)
    guards: list[GuardCall] = field(default_factory=list)


def note_call(context: CheckContext, summary: ModuleSummary, call: Call) -> None:
    """Record a call that averages gradients, adds a guard or sets up a process group."""
    function, location = call.block.scope.function, call.location
    if name := call.named(_DDP) or call.named(_FSDP2):
        short = name.rpartition(".")[2]
        summary.reductions.append(
            Reduction(location, short, function, traceable=short == "DistributedDataParallel")
        )
    elif name := call.named(_FLAT):
        summary.reductions.append(Reduction(location, name, function))
    elif name := call.named(_OTHER):
        summary.reductions.append(Reduction(location, name, function, _OTHER_FIX))
    elif name := call.named(_LIGHTNING):
        summary.reductions += _lightning(context, call, name)
    elif call.named(_TRAINER):
        summary.reductions.append(Reduction(location, "The Trainer", function, _TRAINER_FIX, False, True))
    elif _prepares_model(call):
        summary.reductions.append(Reduction(location, "Accelerate", function, certain=False))
    elif (name := call.named(_SUMS) or call.named(_GATHERS)) and (what := _averaged(call)):
        summary.reductions.append(Reduction(location, f"{name} of {what}", function, _OTHER_FIX))
    elif name := call.named(_FLOWER):
        summary.reductions.append(
            Reduction(location, f"Flower's {name.rpartition('.')[2]}", function, _FLOWER_FIX)
        )
    elif call.named(_GUARDED):
        summary.guards.append(GuardCall(function, None))
    elif call.named(_PROTECT):
        _note_protect(context, summary, call)
    elif not in_tests(location.file):
        _note_group(context, call)


def _prepares_model(call: Call) -> bool:
    passed_in = call.word == "prepare" and "accelerator" in call.owner
    if not (call.named(_PREPARE) or (passed_in and "Accelerator" in call.symbols.used)):
        return False
    if call.may_be("evaluation_mode", True):
        return False
    return not all(
        re.search(r"loader|(^|_)dls?$|batches", last_name(each).lower()) for each in call.node.args
    )


def _lightning(context: CheckContext, call: Call, name: str) -> Iterator[Reduction]:
    used = call.symbols.used
    if used & {"predict", "test", "validate", "eval"} and not used & {"fit", "backward"}:
        return
    strategies = " ".join([*call.texts("strategy"), *call.refers("strategy")]).lower()
    given = call.argument("devices") or call.argument("gpus")
    counts = [len(each.entries.get(None, ())) if isinstance(each, Composite) else each for each in given]
    nodes, each = call.number("num_nodes"), call.number("devices")
    many = (nodes or 1) > 1 or any(isinstance(count, int) and count not in (0, 1) for count in counts)
    if (
        not many
        and counts
        and all(count in (0, 1, "1") for count in counts)
        and not call.argument("num_nodes")
    ):
        return
    if many and not in_tests(call.location.file):
        context.launches.append(
            Launch(call.location, nodes or (None if call.argument("num_nodes") else 1), each)
        )
    fix = _FABRIC_FIX if "Fabric" in name else _TRAINER_FIX
    fix = _OTHER_FIX if re.search("fsdp|deepspeed", strategies) else fix
    certain = many or bool(re.search("ddp|fsdp|deepspeed", strategies))
    yield Reduction(
        call.location, f"Lightning's {name.rpartition('.')[2]}", call.block.scope.function, fix, certain, True
    )


def _averaged(call: Call) -> str | None:
    """What a collective averages, if that decides the update."""
    gathers = call.named(_GATHERS)
    if gathers and (
        "mean" not in call.symbols.used
        or call.symbols.used & {"aggregate", "Guard", "median", "sort", "topk"}
    ):
        return None  # The gathered gradients may go to a robust rule.
    named = [each.value for each in call.node.keywords if each.arg in ("tensor", "input")]
    given = [*call.node.args[: 2 if gathers or "scatter" in call.word else 1], *named]
    if any(_is_gradient(each, call) for each in given):
        return "a gradient"
    match given:
        case [ast.Name() as name] | [ast.Attribute(value=ast.Name() as name, attr="data")]:
            if any(
                each.iterates and last_name(each.value) == "parameters"
                for each in call.symbols.visible(name, call.block)
            ):
                return "the weights"
    return None


def _is_gradient(node: ast.AST, call: Call, depth: int = 3) -> bool:
    """Whether it is made of `.grad`, and is not just a figure about one, such as its norm."""
    parts = list(ast.walk(node))
    words = [last_name(part) for part in parts]
    if any(re.search(r"norm|^(sum|max|isnan|isinf|isfinite|numel|any|all|zeros\w*|len)$", w) for w in words):
        return False
    if any(map(_GRADIENT.fullmatch, words)):
        return True
    names = [part for part in parts if isinstance(part, ast.Name)][:4] if depth else []
    sources = (each.value for name in names for each in call.symbols.visible(name, call.block)[:4])
    return any(_is_gradient(each, call, depth - 1) for each in sources if isinstance(each, ast.expr))


def _note_protect(context: CheckContext, summary: ModuleSummary, call: Call) -> None:
    models, file = call.argument("model", 0), call.location.file or ""
    made = {location_of(file, each.made) for each in models if isinstance(each, Ref) and each.made}
    known = UNKNOWN not in models
    unwrapped = known and len(made) == 1 and any(map(_UNWRAPPED.fullmatch, call.refers("model", 0)))
    summary.guards.append(GuardCall(call.block.scope.function, made if known else None, unwrapped))
    if call.argument("action") == ["watch"]:
        context.add("guard-off", "high", call.location, 'With action="watch", bad gradients count in full.')
    if in_tests(file):
        return
    rules, topologies = call.argument("rule") or ["auto"], call.texts("topology")
    known = len(rules) == 1 and UNKNOWN not in str(rules[0]) and isinstance(rules[0], str)
    known &= UNKNOWN not in call.keywords and all(
        each is None or type(each) is int for each in call.argument("f")
    )
    rule = str(rules[0]) if known and not call.argument("redundancy") else None
    f = next((each for each in call.argument("f") if isinstance(each, int)), None)
    topology = topologies[0] if topologies and UNKNOWN not in topologies[0] else "ring"
    keywords = {
        str(name): given[0] if len(given) == 1 and isinstance(given[0], int | float | None) else UNKNOWN
        for name, given in call.keywords.items()
    }
    verify = call.argument("verify") == [True]
    context.guards.append(GuardConfig(call.location, topology, rule, f, verify=verify, keywords=keywords))


def _note_group(context: CheckContext, call: Call) -> None:
    location = call.location
    if call.named(_CONNECT):
        context.connects = True
    elif call.named(_INIT):
        backends = call.argument("backend", 0) or call.argument("dist_backend")
        names = [each.name if isinstance(each, Ref) else str(each) for each in backends]
        context.process_groups.append(Setting(" ".join(names).lower(), location))
        given = call.argument("init_method", 1) or call.argument("store")
        for url in call.texts("init_method", 1) or (
            [] if call.argument("store") else [UNKNOWN if given else "env://"]
        ):
            context.stores.append(Setting(url, location))
        if total := call.number("world_size", 3):
            context.launches.append(Launch(location, total=total))
    elif name := call.named(_STORE):
        file = name.endswith("FileStore")
        for text in call.texts("file_name" if file else "host_name", 0) or [UNKNOWN]:
            context.stores.append(Setting(f"{'file' if file else 'tcp'}://{text}", location))
    elif call.named(_SPAWN) and (each := call.number("nprocs", 2)):
        context.launches.append(Launch(location, total=each))
    elif call.named(_MPI) and not any(group.value == "mpi" for group in context.process_groups):
        context.process_groups.append(Setting("mpi", location))


def check_reductions(context: CheckContext, summaries: Mapping[str, ModuleSummary], guarded: bool) -> None:
    """Report the reductions that no guard covers. `guarded` says that the running job has a guard."""
    covered: set[Reduction] = set()
    imported = {file for name, each in summaries.items() if not in_tests(name) for file in each.imports}
    with_guards = {name for name, summary in summaries.items() if summary.guards}
    bare: dict[Reduction, str] = {}  # With a program that trains through it and has no guard at all.
    for start in summaries if with_guards else ():
        if start in imported and start not in with_guards:
            continue
        program = {name: summaries[name] for name in import_closure({start}, summaries)}
        if program.keys() & with_guards:
            covered.update(
                reduction
                for reduction in _covered(program)
                if in_tests(reduction.location.file) or not in_tests(start)
            )
        elif _TRAINS & summaries[start].used and not in_tests(start):
            reductions = (reduction for each in program.values() for reduction in each.reductions)
            bare |= {
                reduction: start for reduction in reductions if reduction.function in summaries[start].used
            }
    launched = any((launch.workers or 2) > 1 for launch in context.launches)
    for name, summary in summaries.items():
        collective = [reduction for reduction in summary.reductions if reduction.fix != _FLOWER_FIX]
        if collective and not in_tests(name) and not context.process_groups:
            context.process_groups.append(Setting("", collective[0].location))
        said = set()
        for reduction in summary.reductions:
            if reduction.fix != _OTHER_FIX and (guarded or (reduction in covered and reduction not in bare)):
                continue
            # A hand-written reduction is often one call for each layer.
            if not reduction.traceable and (reduction.what, reduction.function) in said:
                continue
            said.add((reduction.what, reduction.function))
            severity: Severity = "high" if reduction.certain or launched else "medium"
            when = "" if reduction.certain else ", when it runs on several ranks,"
            message = f"{reduction.what}{when} takes the plain mean, so one bad worker decides the update."
            message += (
                f" {bare[reduction]} uses it with no guard."
                if reduction in covered and reduction in bare
                else ""
            )
            context.add("undefended-reduction", severity, reduction.location, message, reduction.fix)


def import_closure(starts: set[str], summaries: Mapping[str, ModuleSummary]) -> set[str]:
    """Those modules, and all that they import."""
    reached, queue = {*starts}, [*starts]
    while queue:
        fresh = (summaries[queue.pop()].imports & summaries.keys()) - reached
        reached |= fresh
        queue += fresh
    return reached


def _covered(program: Mapping[str, ModuleSummary]) -> Iterator[Reduction]:
    reductions = [reduction for summary in program.values() for reduction in summary.reductions]
    for summary in program.values():
        for guard in summary.guards:
            runs = guard.function is None or any(guard.function in each.used for each in program.values())
            traced = [
                reduction
                for reduction in reductions
                if reduction.traceable and reduction.location in (guard.made or ())
            ]
            if traced or not runs:
                yield from traced or (
                    reduction for reduction in summary.reductions if reduction.function == guard.function
                )
            else:
                yield from (
                    reduction for reduction in reductions if not (guard.unwrapped and reduction.traceable)
                )


def check_sharding(context: CheckContext, call: Call) -> None:
    if name := call.named(_SAMPLER):
        secret = any(map(_SECRET.fullmatch, call.refers("seed", 4)))
        evaluates = call.node.args and re.search(r"(^|_)(e?val|test|dev($|_))", last_name(call.node.args[0]))
        if secret or evaluates or call.argument("num_replicas", 1) == [1]:
            return
        how = (
            "in order" if call.may_be("shuffle", False) or "split" in name else "by a seed that is no secret"
        )
        message = (
            f"{name.rpartition('.')[2]} assigns samples {how}, so poison can be aimed at one rank or step."
        )
        context.add("predictable-sharding", "low", call.location, message)
    elif call.word == "shard" and UNKNOWN not in call.keywords:
        given = [*call.node.args, *(each.value for each in call.node.keywords)]
        if len(given) >= 2 and (_is_by_rank(given[1], given[0]) or _is_by_rank(given[0], given[1])):
            context.add("predictable-sharding", "low", call.location, _BY_POSITION)


def check_strides(context: CheckContext, symbols: SymbolTable, file: str) -> None:
    """Report sharding such as `data[rank::world_size]`."""
    for node, offset, stride in symbols.strided:
        if _is_by_rank(offset, stride):
            context.add("predictable-sharding", "low", location_of(file, node), _BY_POSITION)


def _is_by_rank(offset: ast.AST | None, stride: ast.AST | None) -> bool:
    return bool(_RANK.search(last_name(offset)) and _SIZE.search(last_name(stride)))
