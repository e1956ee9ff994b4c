"""Environment variables that weaken a job, wherever they are set."""

import re
from collections.abc import Mapping

from gradward._deploy.posture.addresses import check_download
from gradward._deploy.posture.findings import Place
from gradward._deploy.posture.survey import Launch, Setting, Survey
from gradward._deploy.posture.walk import Source

TRUE = ("1", "y", "yes", "true", "on")
_OF_A_JOB = re.compile(
    r"(NCCL|GLOO|MASTER|TORCH_FORCE|PET)_\w+|GRADWARD_MODE|TORCHELASTIC_RUN_ID|FI_PROVIDER|(LOCAL_)?WORLD_SIZE|SLURM_(NNODES|NTASKS)"
    r"|PYTHONHTTPSVERIFY|CURL_CA_BUNDLE|HF_ENDPOINT|\w*TRUST_REMOTE_CODE"
)
_DOWNLOADS = re.compile(
    r"HF_ENDPOINT|\w*INDEX_URL|\w*(DATA|MODEL|WEIGHTS|CHECKPOINT|S3)\w*_(URL|URI|ENDPOINT)"
)
_LINE = re.compile(r"""\s*(?:export\s+)?([A-Za-z_][\w.]{0,200})\s*[=:]\s*(?:"([^"]*)"|'([^']*)'|(.*))""")


def check_variable(survey: Survey, name: str, setting: Setting) -> None:
    value, place = setting.value.strip().lower(), setting.place
    where = "" if place.file else " in this environment"
    if name == "GRADWARD_MODE" and value in ("off", "watch"):
        message = f"GRADWARD_MODE is {value}{where}, so bad gradients count in full."
        survey.add("guard-off", "high", place, message, "Unset GRADWARD_MODE.")
    elif name == "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" and value in TRUE:
        message = f"{name} is set{where}, so torch.load runs code from files, in libraries too."
        survey.add("torch-load", "high", place, message, f"Unset {name}.")
    elif name.endswith("TRUST_REMOTE_CODE") and value in TRUE:
        survey.add("remote-code", "high", place, f"{name} is set{where}, so a hub's code is run unasked.")
    elif (name, value) in (("PYTHONHTTPSVERIFY", "0"), ("CURL_CA_BUNDLE", "")) or (
        name in ("GIT_SSL_NO_VERIFY", "PIP_TRUSTED_HOST", "UV_INSECURE_HOST") and value
    ):
        survey.add("tls-verification-off", "high", place, f"{name}{where} turns certificate checks off.")
    elif _DOWNLOADS.fullmatch(name):
        check_download(survey, setting.value, place)
    elif name in ("GLOO_DEVICE_TRANSPORT_TCP_TLS_PKEY", "GLOO_DEVICE_TRANSPORT_TCP_TLS_CERT"):
        survey.secrets.append(survey.root / setting.value)


def read_environment(survey: Survey, environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        if _OF_A_JOB.fullmatch(name):
            survey.environment[name] = setting = Setting(value, Place())
            check_variable(survey, name, setting)


def read_dotenv(survey: Survey, source: Source, text: str) -> None:
    from_here: dict[str, Setting] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if found := _LINE.match(line):
            value = found[2] or found[3] or re.split(r"(?:^|\s)#", found[4] or "")[0].strip()
            from_here[found[1]] = Setting(value, Place(source.name, number))
    for name, setting in from_here.items():
        check_variable(survey, name, setting)
    if source.name == ".env":  # Compose and python-dotenv read this one unasked.
        survey.environment = from_here | survey.environment
    imply_launch(survey, source.name, from_here)


def imply_launch(
    survey: Survey, file: str, variables: Mapping[str, Setting], nodes: int | None = None
) -> None:
    """For a file with no launcher in it, that still says where the ranks meet."""
    for name in "MASTER_ADDR", "PET_MASTER_ADDR", "GLOO_DEVICE_TRANSPORT", "WORLD_SIZE":
        if name in variables and variables[name].place.file == file:
            survey.launches.append(
                Launch(variables[name].place, nodes, variables=dict(variables), implied=True)
            )
            return
