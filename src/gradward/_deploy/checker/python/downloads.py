"""Finds downloads that can be tampered with: unpinned hub repositories, plain HTTP, and unverified TLS."""

import os
import re

from gradward._deploy.checker.addresses import check_download, is_unencrypted, is_unencrypted_data
from gradward._deploy.checker.context import UNKNOWN, CheckContext, shortened
from gradward._deploy.checker.findings import Severity
from gradward._deploy.checker.python.calls import Call
from gradward._deploy.checker.python.values import Ref, Value

COMMIT = re.compile(r"(.*:)?[0-9a-f]{40}")
# Each with the keyword and the position of the repository's name.
_LOADERS = (
    (re.compile(r"huggingface_hub\.(.*\.)?(hf_hub|snapshot)_download"), "repo_id", 0),
    (re.compile(r"datasets\.(load\.)?load_dataset(_builder)?"), "path", 0),
    (re.compile(r"transformers\.(pipelines\.)?pipeline"), "model", 1),
    (
        re.compile(r"sentence_transformers\.(\w+\.)?(SentenceTransformer|CrossEncoder)"),
        "model_name_or_path",
        0,
    ),
    (re.compile(r"vllm\.LLM"), "model", 0),
    (re.compile(r"peft\.Peft(Mixed)?Model\w*\.from_pretrained"), "model_id", 1),
)
_TIMM = re.compile(r"timm\.(models\.)?create_model")
_TORCH = re.compile(r"torch\..*")  # Its `from_pretrained` makes an embedding of a tensor.
_REPOSITORY = re.compile(rf"[\w{UNKNOWN}][\w.{UNKNOWN}-]*(/[\w.{UNKNOWN}-]+)?")
# What `load_dataset` takes in place of a repository, to read files.
_FORMATS = re.compile(r"json|csv|text|parquet|arrow|pandas|xml|hdf5|webdataset|\w+folder")
_CLIENT = re.compile(
    r"(requests|httpx|aiohttp|urllib3?|boto3|botocore|s3fs|fsspec|gdown|wget|smart_open|ssl|minio|pooch)\..*"
)
_FETCH = re.compile(
    r"(requests|httpx|aiohttp|urllib3)\.(.*\.)?(get|post|request|stream)|.*\.(urlopen|urlretrieve|load_url)"
    r"|(.*\.)?_?(maybe_)?download\w*|pandas\.read_\w+|numpy\.(loadtxt|genfromtxt)|datasets\.load_dataset"
    r"|(fsspec|smart_open)\.open|webdataset\.\w+|pooch\.retrieve|torch\.hub\.\w+_url\w*|.*\.get_file"
)
_FETCH_WORD = re.compile(r"_?(maybe_)?(download|fetch)\w*|urlopen|urlretrieve")
_READS_DATA = re.compile(r"data|load|read|open|stream|shard|from_url", re.IGNORECASE)
_SESSION = re.compile(r"session|client|http", re.IGNORECASE)
_CONNECTIONS = {"ftplib.FTP": "ftp", "http.client.HTTPConnection": "http"}
_UNVERIFIED = re.compile(r"ssl\._create_(unverified|stdlib)_context")


def check_hub(context: CheckContext, call: Call) -> None:
    """Report a model or data set that is taken from a hub by name, and so changes with its repository."""
    sources, revisions = _sources(call), call.argument("revision")
    if call.may_be("local_files_only", True):
        return
    if revisions and all(map(_may_be_commit, revisions)):
        return
    names = [each if isinstance(each, str) else UNKNOWN for each in sources if each is not None]
    names = [name for name in names if _may_be_repository(context, call, name)]
    known = next((name for name in names if UNKNOWN not in name), None)
    certain = known and UNKNOWN not in (*names, *call.keywords)  # Otherwise it is at most a default.
    severity: Severity = "medium" if certain else "low"
    if known:
        message = (
            f"{call.word} takes whatever {shortened(known)} holds that day, unless it is given a commit."
        )
    else:
        message = f"If {call.word} is given a hub's repository, it takes whatever that holds that day."
    if names:
        context.add("unpinned-download", severity, call.location, message)


def _sources(call: Call) -> list[Value]:
    for pattern, keyword, position in _LOADERS:
        if call.named(pattern):
            return call.argument(keyword, position)
    if call.named(_TIMM):
        found = (re.fullmatch(r"hf[_-]hub:(.*?)(?:@(.*))?", name) for name in call.texts("model_name", 0))
        return [each[1] for each in found if each and not _may_be_commit(each[2])]
    if call.word == "from_pretrained" and not call.named(_TORCH) and "Embedding" not in call.owner:
        named = (call.argument(keyword) for keyword in ("model_name", "model_id", "repo_id"))
        return call.argument("pretrained_model_name_or_path", 0) or next(filter(None, named), [])
    return []


def _may_be_commit(revision: Value) -> bool:
    """A branch or a tag can be moved."""
    if isinstance(revision, str):
        return UNKNOWN in revision or bool(COMMIT.fullmatch(revision))
    return revision is not None


def _may_be_repository(context: CheckContext, call: Call, name: str) -> bool:
    if not _REPOSITORY.fullmatch(name) or (call.word.startswith("load_dataset") and _FORMATS.fullmatch(name)):
        return False
    if re.search(r"(^|/)checkpoint-|\.(json|safetensors|bin|pth?)$", name):
        return False
    # The libraries prefer a folder of that name.
    beside = (context.root / (call.location.file or "")).parent
    return not any(os.path.isdir(folder / name) for folder in (context.root, beside))


def check_downloads(context: CheckContext, call: Call) -> None:
    asks = call.word in ("get", "post", "request", "stream") and _SESSION.search(call.owner)
    if asks or call.named(_FETCH) or _FETCH_WORD.fullmatch(call.word):
        urls = [text.rpartition(" ")[2] if text.startswith("pipe:") else text for text in call.all_texts()]
    elif call.named(_CLIENT):
        urls = [*call.texts("endpoint_url"), *call.texts("base_url")]
    elif scheme := next(filter(None, map(_CONNECTIONS.get, call.names)), None):
        urls = [f"{scheme}://{host}" for host in call.texts("host", 0)]
    elif call.names and _READS_DATA.search(call.word):  # A function of this module is followed instead.
        urls = [*filter(is_unencrypted_data, call.all_texts())]
    else:
        return
    hashed = any(re.search(r"sha\d|hash|checksum", str(key)) for key in call.keywords)
    for url in [*filter(is_unencrypted, urls)][:1]:
        check_download(context, url, call.location, hashed and not call.may_be("check_hash", False))


def check_tls(context: CheckContext, call: Call) -> None:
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
        context.add(
            "tls-verification-off", "high", call.location, "Any server's certificate is accepted here."
        )


def turns_verification_off(attribute: str, owners: set[str], values: list[Value]) -> bool:
    """Whether storing one of `values` in that attribute does."""
    names = [value.name for value in values if isinstance(value, Ref)]
    if attribute in ("verify", "check_hostname") and any(value is False for value in values):
        clients = (_CLIENT.fullmatch(owner) or _SESSION.search(owner) for owner in owners)
        return attribute == "check_hostname" or any(clients)
    return any(_UNVERIFIED.fullmatch(name) or name.endswith("ssl.CERT_NONE") for name in names)
