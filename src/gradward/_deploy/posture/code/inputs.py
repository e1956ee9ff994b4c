"""Calls that let what a job reads run code, change on the way, or be aimed at one worker."""

import ast
import re

from gradward._deploy.posture.addresses import check_download, is_plain, is_plain_data
from gradward._deploy.posture.code.calls import Call
from gradward._deploy.posture.code.hubs import COMMIT, check_hub
from gradward._deploy.posture.code.scopes import word_of
from gradward._deploy.posture.code.values import Ref, Table, Value
from gradward._deploy.posture.findings import Severity
from gradward._deploy.posture.survey import UNKNOWN, Survey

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
_HUB = re.compile(r"torch\.hub\.(load|list|help)")
_CLIENTS = (
    r"(requests|httpx|aiohttp|urllib3?|boto3|botocore|s3fs|fsspec|gdown|wget|smart_open|ssl|minio|pooch)\..*"
)
_CLIENT = re.compile(_CLIENTS)
_FETCH = re.compile(
    r"(requests|httpx|aiohttp|urllib3)\.(.*\.)?(get|post|request|stream)|.*\.(urlopen|urlretrieve|load_url)"
    r"|(.*\.)?_?(maybe_)?download\w*|pandas\.read_\w+|numpy\.(loadtxt|genfromtxt)|datasets\.load_dataset"
    r"|(fsspec|smart_open)\.open|webdataset\.\w+|pooch\.retrieve|torch\.hub\.\w+_url\w*|.*\.get_file"
)
_FETCH_WORD = re.compile(r"_?(maybe_)?(download|fetch)\w*|urlopen|urlretrieve")
_READS = re.compile(r"data|load|read|open|stream|shard|from_url", re.IGNORECASE)
_SESSION = re.compile(r"session|client|http", re.IGNORECASE)
_CONNECTIONS = {"ftplib.FTP": "ftp", "http.client.HTTPConnection": "http"}
_UNVERIFIED = re.compile(r"ssl\._create_(unverified|stdlib)_context")
_SAMPLER = re.compile(
    r"torch\.utils\.data\.(distributed\.)?DistributedSampler|datasets\.distributed\.split_dataset_by_node"
)
_SECRET = re.compile(r"(secrets\.\w+|os\.urandom|int\.from_bytes|random\.SystemRandom\(\)\.\w+)\(\)")
_RANK, _SIZE = re.compile(r"rank|process_index", re.I), re.compile(r"world|replicas|num_proc|size", re.I)
# weights_only is the default from torch 2.6. Ranges are tried on these releases.
_OLD = re.compile(r"[01]\.|2(\.[0-5](\D|$)|$)")
_RELEASES = [f"{major}.{minor}.{patch}" for major in (1, 2, 3) for minor in range(30) for patch in range(3)]
_OLD_RELEASES = [release for release in _RELEASES if _OLD.match(release)]
_NEW_RELEASES = [release for release in _RELEASES if not _OLD.match(release)]


def check_call(survey: Survey, call: Call) -> None:
    for rule in (
        _loading,
        _pickles,
        _checkpoints,
        _handed_on,
        _remote_code,
        _downloads,
        _verification,
        _sharding,
    ):
        rule(survey, call)


def _loading(survey: Survey, call: Call) -> None:
    if not (name := call.named(_TORCH_LOAD) or call.named(_FROM_URL)):
        if _RESTORES.fullmatch(call.word) and call.may_be("weights_only", False):
            survey.add(
                "torch-load", "high", call.place, "With weights_only=False, a checkpoint can run any code."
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
        severity, why = _by_version(survey)
    survey.add("torch-load", severity, call.place, f"{name} {why}.")


def _is_copy(call: Call) -> bool:
    """Whether it loads only what this process has just saved in memory."""
    match call.argument("f", 0):
        case [Ref(name=name)] if name.endswith(".dumps()"):
            return True
        case [Ref(name="io.BytesIO()", made=ast.Call(args=[]))] if call.node.args:
            saves = (each for each, spot in call.values.index.calls if spot.scope is call.spot.scope)
            buffers = (each.args[1] for each in saves if each.args[1:] and word_of(each) in ("save", "dump"))
            return word_of(call.node.args[0]) in map(word_of, buffers)
    return False


def _by_version(survey: Survey) -> tuple[Severity, str]:
    safe = False
    for need in (need for need in survey.needs if need.name == "torch"):
        pin = need.pin or ""
        old = bool(_OLD.match(pin)) if pin else any(need.versions.filter(_OLD_RELEASES))
        if old and (pin or not any(need.versions.filter(_NEW_RELEASES))):
            return "high", f"has no weights_only, and with torch{need.versions} the file can run any code"
        safe |= not old
    if safe:
        return "low", "has no weights_only. That is safe in the torch required here, but not before 2.6"
    return (
        "medium",
        "has no weights_only, and nothing rules out a torch before 2.6, which runs the file's code",
    )


def _pickles(survey: Survey, call: Call) -> None:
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
        survey.add("pickle", "high", call.place, f"{name} runs whatever code its input asks for.")
    if name := call.named(_OBJECTS):
        message = f"{name} unpickles other ranks' bytes, so one bad rank can run code on the rest."
        survey.add("object-collective", "high", call.place, message)
    elif call.named(_RPC):
        message = "Torch's RPC runs whatever a peer sends, so one bad rank can run code on the rest."
        fix = (
            "Use collectives of tensors, or let only trusted hosts reach the job, with `gradward wireguard`."
        )
        survey.add("object-collective", "high", call.place, message, fix, once=True)


def _checkpoints(survey: Survey, call: Call) -> None:
    name, index = call.named(_CHECKPOINTS), call.values.index
    # An engine comes out of a tuple, and an accelerator is often passed in, so the methods' names have to do.
    if (
        call.word == "load_checkpoint"
        and "deepspeed" in index.imports
        and re.search("engine|model", call.owner)
    ):
        name = "DeepSpeed's load_checkpoint"
    elif (
        call.word == "load_state"
        and "accelerator" in call.owner
        and "register_for_checkpointing" in index.used
    ):
        name = "Accelerate's load_state, for registered objects,"
    readers = call.argument("storage_reader")
    safe = readers and all(isinstance(each, Ref) and _SAFETENSORS.fullmatch(each.name) for each in readers)
    if name and not safe:
        message = f"{name} runs whatever code the checkpoint asks for."
        survey.add("pickle", "high", call.place, message, _CHECKPOINT_FIX)


def _handed_on(survey: Survey, call: Call) -> None:
    """As in `map(pickle.loads, blobs)` and `DatasetFolder(loader=torch.load)`."""
    handed = call.argument("func", 0) if _APPLIES.fullmatch(call.word) else call.argument("loader")
    for name in (each.name for each in handed if isinstance(each, Ref) and not each.preset):
        if _PICKLE.fullmatch(name):
            survey.add("pickle", "high", call.place, f"{name} runs whatever code its input asks for.")
        elif _TORCH_LOAD.fullmatch(name):
            severity, why = _by_version(survey)
            survey.add("torch-load", severity, call.place, f"{name} {why}.")


def _remote_code(survey: Survey, call: Call) -> None:
    tables = (each for values in call.keywords.values() for each in values if isinstance(each, Table))
    passed_on = any(True in table.entries.get("trust_remote_code", ()) for table in tables)
    if (passed_on or call.may_be("trust_remote_code", True)) and call.word not in ("dict", "update"):
        what, pins = "trust_remote_code=True", call.texts("code_revision") or call.texts("revision")
    elif (name := call.named(_HUB)) and "local" not in call.texts("source"):
        what, pins = name, call.texts("repo_or_dir", 0)
    else:
        check_hub(survey, call)
        return
    if pins and all(map(COMMIT.fullmatch, pins)):
        survey.add("remote-code", "low", call.place, f"{what} runs a repository's code, at a fixed commit.")
    else:
        survey.add("remote-code", "high", call.place, f"{what} runs whatever code its source has that day.")


def _downloads(survey: Survey, call: Call) -> None:
    asks = call.word in ("get", "post", "request", "stream") and _SESSION.search(call.owner)
    if asks or call.named(_FETCH) or _FETCH_WORD.fullmatch(call.word):
        urls = [text.rpartition(" ")[2] if text.startswith("pipe:") else text for text in call.all_texts()]
    elif call.named(_CLIENT):
        urls = [*call.texts("endpoint_url"), *call.texts("base_url")]
    elif scheme := next(filter(None, map(_CONNECTIONS.get, call.names)), None):
        urls = [f"{scheme}://{host}" for host in call.texts("host", 0)]
    elif call.names and _READS.search(call.word):  # A function of this module is followed instead.
        urls = [*filter(is_plain_data, call.all_texts())]
    else:
        return
    hashed = any(re.search(r"sha\d|hash|checksum", str(key)) for key in call.keywords)
    for url in [*filter(is_plain, urls)][:1]:
        check_download(survey, url, call.place, hashed and not call.may_be("check_hash", False))


def _verification(survey: Survey, call: Call) -> None:
    client = call.named(_CLIENT)
    # A session that is passed in has no known type, so its method's name has to do.
    unknown = call.word in ("get", "post", "put", "head", "request") or call.word.startswith("download")
    off = ["verify"] * unknown + ["verify", "ssl", "verify_ssl", "cert_check"] * bool(client)
    no_certificate = [*call.texts("cert_reqs"), *call.refers("cert_reqs")] if client else []
    if (
        any(call.may_be(keyword, False) for keyword in off)
        or any(each.endswith("NONE") for each in no_certificate)
        or call.named(_UNVERIFIED)
    ):
        survey.add("tls-verification-off", "high", call.place, "Any server's certificate is accepted here.")


def turns_verification_off(attribute: str, owners: set[str], values: list[Value]) -> bool:
    """Whether storing one of `values` in that attribute does."""
    names = [value.name for value in values if isinstance(value, Ref)]
    if attribute in ("verify", "check_hostname") and any(value is False for value in values):
        clients = (_CLIENT.fullmatch(owner) or _SESSION.search(owner) for owner in owners)
        return attribute == "check_hostname" or any(clients)
    return any(_UNVERIFIED.fullmatch(name) or name.endswith("ssl.CERT_NONE") for name in names)


def _sharding(survey: Survey, call: Call) -> None:
    if name := call.named(_SAMPLER):
        secret = any(map(_SECRET.fullmatch, call.refers("seed", 4)))
        evaluates = call.node.args and re.search(r"(^|_)(e?val|test|dev($|_))", word_of(call.node.args[0]))
        if secret or evaluates or call.argument("num_replicas", 1) == [1]:
            return
        how = (
            "in order" if call.may_be("shuffle", False) or "split" in name else "by a seed that is no secret"
        )
        message = (
            f"{name.rpartition('.')[2]} deals samples {how}, so poison can be aimed at one rank or step."
        )
        survey.add("predictable-sharding", "low", call.place, message)
    elif call.word == "shard" and UNKNOWN not in call.keywords:
        given = [*call.node.args, *(each.value for each in call.node.keywords)]
        if len(given) >= 2 and (is_by_rank(given[1], given[0]) or is_by_rank(given[0], given[1])):
            survey.add("predictable-sharding", "low", call.place, BY_POSITION)


BY_POSITION = "Samples are dealt by position, so poison can be aimed at one rank."


def is_by_rank(index: ast.AST | None, stride: ast.AST | None) -> bool:
    return bool(_RANK.search(word_of(index)) and _SIZE.search(word_of(stride)))
