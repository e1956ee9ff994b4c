"""Where gradients are averaged, where a guard is put on, and which of the first lack the second."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gradward._deploy.posture.code.calls import Call, place_of
from gradward._deploy.posture.code.scopes import Index, word_of
from gradward._deploy.posture.code.values import Ref, Table
from gradward._deploy.posture.findings import Place, Severity
from gradward._deploy.posture.survey import UNKNOWN, Defence, Launch, Setting, Survey, in_tests

_TRAINER_FIX = "Call gradward.protect(trainer) on every rank, before training starts."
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
_OTHER = re.compile(
    r"torch\.distributed\..*\.FullyShardedDataParallel|deepspeed\.initialize|horovod\.\w+\.DistributedOptimizer"
    r"|(apex|megatron|fairscale)\..*\.\w*DataParallel|ray\.train\.torch\.prepare_model"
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


@dataclass(frozen=True)
class Site:
    place: Place
    what: str
    function: str | None
    fix: str | None = None
    certain: bool = True  # Otherwise it is distributed only if it is launched so.
    traceable: bool = False  # What the call returns is what `protect` must be given.


@dataclass(frozen=True)
class Shield:
    function: str | None
    made: set[Place] | None  # The calls that may have made its model, if all are known.
    unwrapped: bool = False  # Its model is a plain module, which only FSDP2 distributes in place.


@dataclass
class Outline:
    """What is kept of a module once its tree is dropped."""

    imports: set[str] = field(default_factory=set)  # The project's files.
    used: set[str] = field(default_factory=set)
    sites: list[Site] = field(default_factory=list)
    shields: list[Shield] = field(default_factory=list)


def note_call(survey: Survey, outline: Outline, call: Call, index: Index) -> None:
    function, place = call.spot.scope.function, call.place
    if name := call.named(_DDP) or call.named(_FSDP2):
        short = name.rpartition(".")[2]
        outline.sites.append(Site(place, short, function, traceable=short == "DistributedDataParallel"))
    elif name := call.named(_OTHER):
        outline.sites.append(Site(place, name, function, _OTHER_FIX))
    elif name := call.named(_LIGHTNING):
        outline.sites += _lightning(survey, call, name)
    elif call.named(_TRAINER):
        outline.sites.append(Site(place, "The Trainer", function, _TRAINER_FIX, False, True))
    elif _prepares_model(call, index):
        outline.sites.append(Site(place, "Accelerate", function, certain=False))
    elif (name := call.named(_SUMS) or call.named(_GATHERS)) and (what := _averaged(call, index)):
        outline.sites.append(Site(place, f"{name} of {what}", function, _OTHER_FIX))
    elif name := call.named(_FLOWER):
        outline.sites.append(Site(place, f"Flower's {name.rpartition('.')[2]}", function, _FLOWER_FIX))
    elif call.named(_GUARDED):
        outline.shields.append(Shield(function, None))
    elif call.named(_PROTECT):
        _note_protect(survey, outline, call)
    elif not in_tests(place.file):
        _note_group(survey, call)


def _prepares_model(call: Call, index: Index) -> bool:
    passed_in = call.word == "prepare" and "accelerator" in call.owner
    if not (call.named(_PREPARE) or (passed_in and "Accelerator" in index.used)):
        return False
    if call.may_be("evaluation_mode", True):
        return False
    return not all(re.search(r"loader|(^|_)dls?$|batches", word_of(each).lower()) for each in call.node.args)


def _lightning(survey: Survey, call: Call, name: str) -> Iterator[Site]:
    used = call.values.index.used
    if used & {"predict", "test", "validate", "eval"} and not used & {"fit", "backward"}:
        return
    strategies = " ".join([*call.texts("strategy"), *call.refers("strategy")]).lower()
    given = call.argument("devices") or call.argument("gpus")
    counts = [len(each.entries.get(None, ())) if isinstance(each, Table) else each for each in given]
    nodes, each = call.number("num_nodes"), call.number("devices")
    many = (nodes or 1) > 1 or any(isinstance(count, int) and count not in (0, 1) for count in counts)
    if (
        not many
        and counts
        and all(count in (0, 1, "1") for count in counts)
        and not call.argument("num_nodes")
    ):
        return
    if many and not in_tests(call.place.file):
        survey.launches.append(Launch(call.place, nodes or (None if call.argument("num_nodes") else 1), each))
    fix = _OTHER_FIX if "Fabric" in name or re.search("fsdp|deepspeed", strategies) else _TRAINER_FIX
    certain = many or bool(re.search("ddp|fsdp|deepspeed", strategies))
    yield Site(
        call.place, f"Lightning's {name.rpartition('.')[2]}", call.spot.scope.function, fix, certain, True
    )


def _averaged(call: Call, index: Index) -> str | None:
    """What a collective averages, if that decides the update."""
    gathers = call.named(_GATHERS)
    if gathers and (
        "mean" not in index.used or index.used & {"aggregate", "Guard", "median", "sort", "topk"}
    ):
        return None  # The rows may go to a robust rule.
    named = [each.value for each in call.node.keywords if each.arg in ("tensor", "input")]
    given = [*call.node.args[: 2 if gathers or "scatter" in call.word else 1], *named]
    if any(_is_gradient(each, call, index) for each in given):
        return "a gradient"
    match given:
        case [ast.Name() as name] | [ast.Attribute(value=ast.Name() as name, attr="data")]:
            if any(
                each.each and word_of(each.value) == "parameters" for each in index.visible(name, call.spot)
            ):
                return "the weights"
    return None


def _is_gradient(node: ast.AST, call: Call, index: Index, depth: int = 3) -> bool:
    """Whether it is made of `.grad`, and is not just a figure about one, such as its norm."""
    parts = list(ast.walk(node))
    words = [word_of(part) for part in parts]
    if any(re.search(r"norm|^(sum|max|isnan|isinf|isfinite|numel|any|all|zeros\w*|len)$", w) for w in words):
        return False
    if any(map(_GRADIENT.fullmatch, words)):
        return True
    names = [part for part in parts if isinstance(part, ast.Name)][:4] if depth else []
    sources = (each.value for name in names for each in index.visible(name, call.spot)[:4])
    return any(_is_gradient(each, call, index, depth - 1) for each in sources if isinstance(each, ast.expr))


def _note_protect(survey: Survey, outline: Outline, call: Call) -> None:
    models, file = call.argument("model", 0), call.place.file or ""
    made = {place_of(file, each.made) for each in models if isinstance(each, Ref) and each.made}
    known = UNKNOWN not in models
    unwrapped = known and len(made) == 1 and any(map(_UNWRAPPED.fullmatch, call.refers("model", 0)))
    outline.shields.append(Shield(call.spot.scope.function, made if known else None, unwrapped))
    if call.argument("action") == ["watch"]:
        survey.add("guard-off", "high", call.place, 'With action="watch", bad gradients count in full.')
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
    survey.defences.append(Defence(call.place, topology, rule, f, verify=verify, keywords=keywords))


def _note_group(survey: Survey, call: Call) -> None:
    place = call.place
    if call.named(_CONNECT):
        survey.connects = True
    elif call.named(_INIT):
        backends = call.argument("backend", 0) or call.argument("dist_backend")
        names = [each.name if isinstance(each, Ref) else str(each) for each in backends]
        survey.groups.append(Setting(" ".join(names).lower(), place))
        given = call.argument("init_method", 1) or call.argument("store")
        for url in call.texts("init_method", 1) or (
            [] if call.argument("store") else [UNKNOWN if given else "env://"]
        ):
            survey.stores.append(Setting(url, place))
        if total := call.number("world_size", 3):
            survey.launches.append(Launch(place, total=total))
    elif name := call.named(_STORE):
        file = name.endswith("FileStore")
        for text in call.texts("file_name" if file else "host_name", 0) or [UNKNOWN]:
            survey.stores.append(Setting(f"{'file' if file else 'tcp'}://{text}", place))
    elif call.named(_SPAWN) and (each := call.number("nprocs", 2)):
        survey.launches.append(Launch(place, total=each))
    elif call.named(_MPI) and not any(group.value == "mpi" for group in survey.groups):
        survey.groups.append(Setting("mpi", place))


def check_sites(survey: Survey, outlines: Mapping[str, Outline], guarded: bool) -> None:
    """`guarded` says that a running job's guard has been seen, which outweighs a search for its call."""
    covered: set[Site] = set()
    imported = {file for name, each in outlines.items() if not in_tests(name) for file in each.imports}
    shielded = {name for name, outline in outlines.items() if outline.shields}
    bare: dict[Site, str] = {}  # With a program that trains through it and has no guard at all.
    for start in outlines if shielded else ():
        if start in imported and start not in shielded:
            continue
        program = {name: outlines[name] for name in reach({start}, outlines)}
        if program.keys() & shielded:
            covered.update(
                site for site in _covered(program) if in_tests(site.place.file) or not in_tests(start)
            )
        elif _TRAINS & outlines[start].used and not in_tests(start):
            sites = (site for each in program.values() for site in each.sites)
            bare |= {site: start for site in sites if site.function in outlines[start].used}
    launched = any((launch.workers or 2) > 1 for launch in survey.launches)
    for name, outline in outlines.items():
        collective = [site for site in outline.sites if site.fix != _FLOWER_FIX]
        if collective and not in_tests(name) and not survey.groups:
            survey.groups.append(Setting("", collective[0].place))
        said = set()
        for site in outline.sites:
            if site.fix != _OTHER_FIX and (guarded or (site in covered and site not in bare)):
                continue
            if not site.traceable and (site.what, site.function) in said:  # Such as one call for each layer.
                continue
            said.add((site.what, site.function))
            severity: Severity = "high" if site.certain or launched else "medium"
            when = "" if site.certain else ", when it runs on several ranks,"
            message = f"{site.what}{when} takes the plain mean, so one bad worker decides the update."
            message += f" {bare[site]} uses it with no guard." if site in covered and site in bare else ""
            survey.add("undefended-reduction", severity, site.place, message, site.fix)


def reach(starts: set[str], outlines: Mapping[str, Outline]) -> set[str]:
    """Those modules, and all that they import."""
    reached, queue = {*starts}, [*starts]
    while queue:
        fresh = (outlines[queue.pop()].imports & outlines.keys()) - reached
        reached |= fresh
        queue += fresh
    return reached


def _covered(program: Mapping[str, Outline]) -> Iterator[Site]:
    sites = [site for outline in program.values() for site in outline.sites]
    for outline in program.values():
        for shield in outline.shields:
            runs = shield.function is None or any(shield.function in each.used for each in program.values())
            traced = [site for site in sites if site.traceable and site.place in (shield.made or ())]
            if traced or not runs:
                yield from traced or (site for site in outline.sites if site.function == shield.function)
            else:
                yield from (site for site in sites if not (shield.unwrapped and site.traceable))
