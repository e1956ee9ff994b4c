"""Small projects, in which a line's `# <- ID SEVERITY` says what must be found on it."""

import re
from textwrap import dedent

from gradward._deploy import run_checks

PROTECTED = """
import torch, gradward
torch.distributed.init_process_group("{backend}")
model = torch.nn.parallel.DistributedDataParallel(network)
gradward.protect(model, optimizer{more})
"""
DIGEST = "sha256:" + "0f" * 32


def protected(backend="gloo", more=""):
    return PROTECTED.format(backend=backend, more=more)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode()
        (folder / name).write_bytes(data)
    return folder


def checked(path, files=None, *, workers=None, environment=None, manifest=None, key=None, offline=True):
    write(path, files or {})
    keys = [key] if key else []
    return run_checks(path, "medium", manifest, keys, workers, offline=offline, environment=environment or {})


def found(report, *ids):
    findings = (each for each in report["findings"] if not ids or each["id"] in ids)
    return {(each["file"], each["line"], each["id"], each["severity"]) for each in findings}


def as_marked(folder, files, *ids, **options):
    """Exactly the marked findings must be reported, of those with one of `ids` if any are given."""
    report = checked(folder, files, **options)
    marked = {
        (name, number, *mark.split())
        for name in files
        for number, line in enumerate((folder / name).read_text().split("\n"), 1)
        for mark in re.findall(r"<- ([\w-]+ \w+)", line)
    }
    assert found(report, *ids) == marked
    return report


def skipped(report):
    return "\n".join(f"{each['what']}: {each['why']}" for each in report["not_checked"])
