"""Finds calls that unpickle, and so let a file, a download or another rank run code."""

import ast
import re

from gradward._deploy.checker.context import CheckContext
from gradward._deploy.checker.findings import Severity
from gradward._deploy.checker.python.calls import Call
from gradward._deploy.checker.python.symbols import last_name
from gradward._deploy.checker.python.values import Ref

_TORCH_LOAD = re.compile(r"torch\.load")
_FROM_URL = re.compile(r"torch\.hub\.load_state_dict_from_url|torch\.utils\.model_zoo\.load_url")
_PICKLE = re.compile(
    r"(pickle|dill|(ray\.)?cloudpickle|compress_pickle)\._?(loads?|Unpickler)|dill\.load_(session|module)"
    r"|(sklearn\.externals\.)?joblib\.load|pandas\.(io\.pickle\.)?read_pickle|shelve\.open"
    r"|marshal\.loads?|jsonpickle\.(decode|loads)|yaml\.unsafe_load(_all)?|torch\.package\.PackageImporter"
    r"|torch\.storage\._load_from_bytes|mlflow\.(pytorch|sklearn|pyfunc)\.load_model"
)
# Readers of checkpoints that unpickle, or run the model's own code, and have no setting to stop it.
_CHECKPOINTS = re.compile(
    r"torch\.distributed\.(_shard\.)?checkpoint\.(\w+\.)?(load|load_state_dict|_load_state_dict_from_keys"
    r"|load_sharded_optimizer_state_dict|dcp_to_torch_save|torch_save_to_dcp|FileSystemReader\(\)\.read_metadata)"
    r"|megatron\.core\.dist_checkpointing\.(serialization\.)?load\w*"
    r"|deepspeed\.utils\.zero_to_fp32\.\w+_zero_checkpoint\w*"
    r"|torch\.(jit|export)\.load|torch\._inductor\.aoti_load_package"
)
_SAFETENSORS = re.compile(r".*HuggingFaceStorageReader\(\)")
_CHECKPOINT_FIX = (
    "Check the checkpoint against a signed manifest first, or keep it where only the job can write. Then "
    "suppress this with that reason. Take other people's weights as safetensors."
)
_RESTORES = re.compile(r".*(load|restore|resume|from_pretrained).*|fit|validate|test|predict")
_APPLIES = re.compile(r"\w*map\w*|submit|apply(_async)?|to_thread|delayed")
_NUMPY, _YAML = re.compile(r"numpy\.load"), re.compile(r"yaml\.load(_all)?")
_OBJECTS = re.compile(
    r"torch\.distributed\.(all_gather_object|gather_object|(broadcast|scatter|recv)_object_list)"
    r"|torch\.distributed\.optim\.ZeroRedundancyOptimizer\(\)\.consolidate_state_dict"
    r"|accelerate\.utils\.(operations\.)?(gather_object|broadcast_object_list)"
    r"|horovod\.torch\.(broadcast|allgather)_object"
    r"|mpi4py\.MPI\.COMM_WORLD\.(bcast|i?recv|sendrecv|(all)?gather|scatter|(all)?reduce|alltoall)"
)
_RPC = re.compile(r"torch\.distributed\.rpc\.init_rpc")
# weights_only is the default from torch 2.6. Ranges are tried on these releases.
_OLD = re.compile(r"[01]\.|2(\.[0-5](\D|$)|$)")
_RELEASES = [f"{major}.{minor}.{patch}" for major in (1, 2, 3) for minor in range(30) for patch in range(3)]
_OLD_RELEASES = [release for release in _RELEASES if _OLD.match(release)]
_NEW_RELEASES = [release for release in _RELEASES if not _OLD.match(release)]


def check_deserialization(context: CheckContext, call: Call) -> None:
    for rule in _torch_load, _pickles, _object_collectives, _checkpoints, _passed_as_callback:
        rule(context, call)


def _torch_load(context: CheckContext, call: Call) -> None:
    if not (name := call.named(_TORCH_LOAD) or call.named(_FROM_URL)):
        if _RESTORES.fullmatch(call.word) and call.may_be("weights_only", False):
            context.add(
                "torch-load", "high", call.location, "With weights_only=False, a checkpoint can run any code."
            )
        return
    if _is_copy(call):
        return
    given = [each for each in call.argument("weights_only") if each is not None]
    severity: Severity
    if call.may_be("weights_only", False) or (not given and call.argument("pickle_module", 2)):
        severity, why = "high", "is told to unpickle anything, so the file can run any code"
    elif given and all(isinstance(each, int) for each in given):
        return
    elif given:
        severity, why = "low", "gets weights_only from a value that is known only when it runs"
    elif name != "torch.load":
        severity, why = "medium", "unpickles what it downloads, unless it is given weights_only=True"
    else:
        severity, why = _by_version(context)
    context.add("torch-load", severity, call.location, f"{name} {why}.")


def _is_copy(call: Call) -> bool:
    """Whether it loads only what this process has just saved in memory."""
    match call.argument("f", 0):
        case [Ref(name=name)] if name.endswith(".dumps()"):
            return True
        case [Ref(name="io.BytesIO()", made=ast.Call(args=[]))] if call.node.args:
            saves = (each for each, block in call.symbols.calls if block.scope is call.block.scope)
            buffers = (
                each.args[1] for each in saves if each.args[1:] and last_name(each) in ("save", "dump")
            )
            return last_name(call.node.args[0]) in map(last_name, buffers)
    return False


def _by_version(context: CheckContext) -> tuple[Severity, str]:
    """How bad a `torch.load` without `weights_only` is under the torch that the project requires."""
    safe = False
    for torch in (each for each in context.dependencies if each.name == "torch"):
        old = bool(_OLD.match(torch.pin)) if torch.pin else any(torch.versions.filter(_OLD_RELEASES))
        if old and (torch.pin or not any(torch.versions.filter(_NEW_RELEASES))):
            return "high", f"has no weights_only, and with torch{torch.versions} the file can run any code"
        safe |= not old
    if safe:
        return "low", "has no weights_only. That is safe in the torch required here, but not before 2.6"
    why = "has no weights_only, and nothing rules out a torch before 2.6, which runs the file's code"
    return "medium", why


def _pickles(context: CheckContext, call: Call) -> None:
    name = call.named(_PICKLE)
    if call.named(_NUMPY) and True in call.argument("allow_pickle", 2):
        name = "numpy.load with allow_pickle"
    if call.may_be("allow_dangerous_deserialization", True):
        name = f"{call.word} with allow_dangerous_deserialization"
    if call.word == "load_model" and call.may_be("safe_mode", False):
        name = "load_model without safe_mode"
    if call.named(_YAML) and any(
        re.search(r"\.C?(Unsafe)?Loader$", each) for each in call.refers("Loader", 1)
    ):
        name = "yaml.load with this Loader"
    if name and not _is_copy(call):
        context.add("pickle", "high", call.location, f"{name} runs whatever code its input asks for.")


def _object_collectives(context: CheckContext, call: Call) -> None:
    if name := call.named(_OBJECTS):
        message = f"{name} unpickles other ranks' bytes, so one bad rank can run code on the rest."
        context.add("object-collective", "high", call.location, message)
    elif call.named(_RPC):
        message = "Torch's RPC runs whatever a peer sends, so one bad rank can run code on the rest."
        fix = (
            "Use collectives of tensors, or let only trusted hosts reach the job, with `gradward wireguard`."
        )
        context.add("object-collective", "high", call.location, message, fix, once=True)


def _checkpoints(context: CheckContext, call: Call) -> None:
    name, word, owner, symbols = call.named(_CHECKPOINTS), call.word, call.owner, call.symbols
    # An engine comes out of a tuple, and an accelerator is often passed in, so the methods' names have to do.
    if word == "load_checkpoint" and "deepspeed" in symbols.imports and re.search("engine|model", owner):
        name = "DeepSpeed's load_checkpoint"
    elif word == "load_state" and "accelerator" in owner and "register_for_checkpointing" in symbols.used:
        name = "Accelerate's load_state, for registered objects,"
    readers = call.argument("storage_reader")
    safe = readers and all(isinstance(each, Ref) and _SAFETENSORS.fullmatch(each.name) for each in readers)
    if name and not safe:
        message = f"{name} runs whatever code the checkpoint asks for."
        context.add("pickle", "high", call.location, message, _CHECKPOINT_FIX)


def _passed_as_callback(context: CheckContext, call: Call) -> None:
    """As in `map(pickle.loads, blobs)` and `DatasetFolder(loader=torch.load)`."""
    callbacks = call.argument("func", 0) if _APPLIES.fullmatch(call.word) else call.argument("loader")
    for name in (each.name for each in callbacks if isinstance(each, Ref) and not each.preset):
        if _PICKLE.fullmatch(name):
            context.add("pickle", "high", call.location, f"{name} runs whatever code its input asks for.")
        elif _TORCH_LOAD.fullmatch(name):
            severity, why = _by_version(context)
            context.add("torch-load", severity, call.location, f"{name} {why}.")
