"""Models and data sets that are taken from a hub by name, and so change when their repository does."""

import os
import re

from gradward._deploy.posture.code.calls import Call
from gradward._deploy.posture.code.values import Value
from gradward._deploy.posture.findings import Severity
from gradward._deploy.posture.survey import UNKNOWN, Survey, quoted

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


def check_hub(survey: Survey, call: Call) -> None:
    sources, revisions = _sources(call), call.argument("revision")
    if call.may_be("local_files_only", True):
        return
    if revisions and all(map(_may_be_commit, revisions)):
        return
    names = [each if isinstance(each, str) else UNKNOWN for each in sources if each is not None]
    names = [name for name in names if _may_be_repository(survey, call, name)]
    known = next((name for name in names if UNKNOWN not in name), None)
    certain = known and UNKNOWN not in (*names, *call.keywords)  # Otherwise it is at most a default.
    severity: Severity = "medium" if certain else "low"
    if known:
        message = f"{call.word} takes whatever {quoted(known)} holds that day, unless it is given a commit."
    else:
        message = f"If {call.word} is given a hub's repository, it takes whatever that holds that day."
    if names:
        survey.add("unpinned-download", severity, call.place, message)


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


def _may_be_repository(survey: Survey, call: Call, name: str) -> bool:
    if not _REPOSITORY.fullmatch(name) or (call.word.startswith("load_dataset") and _FORMATS.fullmatch(name)):
        return False
    if re.search(r"(^|/)checkpoint-|\.(json|safetensors|bin|pth?)$", name):
        return False
    # The libraries prefer a folder of that name.
    beside = (survey.root / (call.place.file or "")).parent
    return not any(os.path.isdir(folder / name) for folder in (survey.root, beside))
