import json

import pytest

from tests.deploy.checker.projects import as_marked, checked, found, protected, skipped, write

REDUCTION = "undefended-reduction"


def test_names_are_followed_through_every_kind_of_alias(tmp_path):
    script = """
        import functools, importlib, pickle as p, torch as t
        from torch import load as fetch
        from dill import *
        import compat
        from compat import restore
        from star import *

        a = p.loads(blob)  # <- pickle high
        b = fetch(path, weights_only=False)  # <- torch-load high
        c = loads(blob)  # <- pickle high
        again = t.serialization.load
        again(path)  # <- torch-load medium
        getattr(p, "load")(file)  # <- pickle high
        importlib.import_module("pickle").load(file)  # <- pickle high
        functools.partial(t.load, weights_only=True)(path)
        functools.partial(t.load, weights_only=compat.SAFE)(path)  # <- torch-load high
        restore(path)  # <- torch-load medium
        compat.serial.loads(blob)  # <- pickle high
        thaw(blob)  # <- pickle high
        pool.map(p.loads, blobs)  # <- pickle high
        Folder("data", loader=fetch)  # <- torch-load medium
        map(functools.partial(t.load, weights_only=True), paths)

        class Saver:
            def __init__(self):
                self.read = p.load

            def get(self):
                return self.read(self.file)  # <- pickle high
    """
    compat = """
        from torch import load as restore
        try:
            import cPickle as serial
        except ImportError:
            import json as serial
        SAFE = False
    """
    as_marked(tmp_path, {"a.py": script, "compat.py": compat, "star.py": "from pickle import loads as thaw"})


def test_comments_strings_and_namesakes_raise_no_alarm(tmp_path):
    script = '''
        """torch.load(path), pickle.loads(blob) and http://example.org/licence"""
        import io, json, pickle, torch, numpy, requests, yaml
        from pickle import load
        from json import load
        from safetensors.torch import load_file
        # pickle.load(file)
        print("pickle.load(file); trust_remote_code=True")
        load(file), json.loads(text), load_file(path), numpy.load(path), model.load(path)
        pickle.dump(thing, file), pickle.loads(pickle.dumps(thing)), yaml.load(text, yaml.SafeLoader)
        log.info("http://example.org/a.tar"), sizes.get("http://example.org/a.tar"), range(start, end, size)
        NAMESPACE = "http://www.w3.org/2000/svg"
        requests.get("https://example.org"), requests.get("http://localhost:80/a", verify="ca.pem")
        Model.from_pretrained("./name", trust_remote_code=False), signed(thing, verify=False)
        options = {"weights_only": True}
        torch.load(path, **options), torch.hub.load("here", "net", source="local")

        def shadowed(pickle, torch):
            return pickle.load(file), torch.load(path)

        def copy(module):
            buffer = io.BytesIO()
            torch.save(module, buffer)
            return torch.load(buffer, weights_only=False)

        class Strict(pickle.Unpickler):
            def find_class(self, module, name):
                raise ValueError(name)

        Strict(file).load()
        if False:
            pickle.load(file)
    '''
    assert as_marked(tmp_path, {"a.py": script})["ok"]


def test_unsafe_inputs(tmp_path):
    script = """
        import argparse, io, os, secrets, ssl, subprocess, urllib.request
        import httpx, joblib, numpy as np, pandas as pd, requests, torch, yaml
        import torch.distributed as dist
        from mpi4py import MPI
        from torch.utils.data import DistributedSampler

        np.load(path, allow_pickle=True)  # <- pickle high
        joblib.load(path)  # <- pickle high
        yaml.load(text, Loader=yaml.UnsafeLoader)  # <- pickle high
        buffer = io.BytesIO()
        bucket.download_fileobj(name, buffer)
        torch.load(buffer, weights_only=False)  # <- torch-load high
        torch.load(path, weights_only=choice())  # <- torch-load low
        torch.hub.load_state_dict_from_url("https://example.org/w")  # <- torch-load medium
        dist.all_gather_object(out, mine)  # <- object-collective high
        dist.broadcast_object_list(items)  # <- object-collective high
        MPI.COMM_WORLD.bcast(thing)  # <- object-collective high
        MPI.COMM_WORLD.Bcast(array)

        options = dict(torch_dtype="auto")
        options["trust_remote_code"] = True
        Model.from_pretrained("name", **options)  # <- remote-code high
        Model.from_pretrained("name", trust_remote_code=True, revision="COMMIT")  # <- remote-code low
        pipeline("task", model_kwargs={"trust_remote_code": True})  # <- remote-code high
        torch.hub.load("owner/repo", "net")  # <- remote-code high

        BASE = "http://user:hunter2@data.example.org"
        urllib.request.urlretrieve(f"{BASE}/{name}.tar?token=hunter2", "a")  # <- plain-http medium
        parser = argparse.ArgumentParser()
        parser.add_argument("--data-url", default=BASE + "/a.csv")
        args = parser.parse_args()
        pd.read_csv(args.data_url)  # <- plain-http medium
        for url in ["https://example.org/a", "ftp://example.org/b"]:
            download_url(url, "data")  # <- plain-http medium

        def get(address):
            return requests.get(address)  # <- plain-http medium

        def through(session):
            session.verify = False  # <- tls-verification-off high
            return session.get(BASE)  # <- plain-http medium

        get(BASE)
        TarDataset(files={"train": [f"{BASE}/a.tar"]})  # <- plain-http medium
        boto3.client("s3", endpoint_url=BASE)  # <- plain-http medium
        ftplib.FTP("example.org")  # <- plain-http medium
        os.environ.update({"PYTHONHTTPSVERIFY": "0"})  # <- tls-verification-off high
        exec(requests.get("https://example.org/a.py").text)  # <- remote-code high
        subprocess.run(["curl", "-k", "https://example.org/a"])  # <- tls-verification-off high
        subprocess.check_call(["curl", "-k", "https://example.org/b"])  # <- tls-verification-off high
        httpx.Client(verify=False)  # <- tls-verification-off high
        with requests.Session() as session:
            session.verify = False  # <- tls-verification-off high
        ssl._create_default_https_context = ssl._create_unverified_context  # <- tls-verification-off high
        os.environ["CURL_CA_BUNDLE"] = ""  # <- tls-verification-off high

        DistributedSampler(train)  # <- predictable-sharding low
        DistributedSampler(train, seed=secrets.randbits(32)), DistributedSampler(val_set)
        files[dist.get_rank() :: dist.get_world_size()]  # <- predictable-sharding low
        train.shard(num_shards=world_size, index=rank)  # <- predictable-sharding low
        mine = number % world_size == rank  # <- predictable-sharding low
        range(rank, len(train), world_size)  # <- predictable-sharding low
        np.array_split(files, world_size)[rank]  # <- predictable-sharding low
        pixels[start::stride]
    """.replace("COMMIT", "a" * 40)
    ids = (
        "pickle torch-load object-collective remote-code plain-http tls-verification-off predictable-sharding"
    )
    assert "hunter2" not in str(as_marked(tmp_path, {"a.py": script}, *ids.split()))


def test_loaders_that_unpickle_inside_a_library(tmp_path):
    script = """
        import deepspeed, numpy, torch
        import torch.distributed.checkpoint as dcp
        from megatron.core import dist_checkpointing
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
        from torch.distributed.checkpoint.state_dict_loader import load

        dcp.load(state, checkpoint_id=path)  # <- pickle high
        load(state, storage_reader=dcp.FileSystemReader(path))  # <- pickle high
        dcp.load_state_dict(state, reader)  # <- pickle high
        dcp.FileSystemReader(path).read_metadata()  # <- pickle high
        dcp_to_torch_save(path, out)  # <- pickle high
        dist_checkpointing.load(state, path)  # <- pickle high
        engine.load_checkpoint(path)  # <- pickle high
        torch.jit.load(path)  # <- pickle high
        torch.export.load(path)  # <- pickle high
        numpy.load(path, None, True)  # <- pickle high
        accelerator.register_for_checkpointing(schedule)
        accelerator.load_state(path)  # <- pickle high
        Model.from_pretrained("./here", weights_only=False)  # <- torch-load high
        trainer.fit(module, ckpt_path=path, weights_only=False)  # <- torch-load high

        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(path))
        dcp.save(state, checkpoint_id=path), model.load_state_dict(state), load_checkpoint(path)
        trainer.save_checkpoint(path, weights_only=False)
    """
    as_marked(tmp_path, {"a.py": script})


def test_files_that_are_run_as_code(tmp_path):
    script = """
        import ast, importlib.util, pathlib, runpy, sys, urllib.request

        exec(open(sys.argv[1]).read())  # <- executed-file medium
        exec(open("missing.py").read())  # <- executed-file medium
        def source(name):
            with open(name) as opened:
                return opened.read()
        exec(source(sys.argv[2]))  # <- executed-file medium
        exec(compile(pathlib.Path(path).read_text(), path, "exec"))  # <- executed-file medium
        with open(path) as file:
            text = file.read().strip()
            rows = [eval(line) for line in file]  # <- executed-file medium
        settings = eval(text)  # <- executed-file medium
        runpy.run_path(path)  # <- executed-file medium
        importlib.util.spec_from_file_location("config", path)  # <- executed-file medium
        code = urllib.request.urlopen(url).read().decode()
        exec(compile(code, url, "exec"))  # <- remote-code high
        exec(open("configurator.py").read())  # <- executed-file low

        ast.literal_eval(text), model.eval(), eval("1 + 1"), compile(text, path, "exec")
    """
    files = {"a.py": script, "configurator.py": "exec(open(name).read())  # <- executed-file medium"}
    report = as_marked(tmp_path, files)
    assert checked(tmp_path / "a.py")["findings"] == report["findings"]


def test_what_comes_from_a_hub_needs_a_commit(tmp_path):
    script = """
        import datasets, peft, timm, torch, transformers
        from huggingface_hub import hf_hub_download, snapshot_download
        from transformers import AutoModel, AutoTokenizer

        NAME, PINNED = "owner/net", "COMMIT"
        AutoModel.from_pretrained("gpt2")  # <- unpinned-download medium
        AutoTokenizer.from_pretrained(NAME, revision="main")  # <- unpinned-download medium
        AutoModel.from_pretrained(args.model)  # <- unpinned-download low
        AutoModel.from_pretrained(NAME, **options())  # <- unpinned-download low
        peft.PeftModel.from_pretrained(base, "owner/adapter")  # <- unpinned-download medium
        hf_hub_download(NAME, "weights.bin")  # <- unpinned-download medium
        snapshot_download(repo_id=NAME, revision=None)  # <- unpinned-download medium
        datasets.load_dataset("owner/texts")  # <- unpinned-download medium
        transformers.pipeline("fill-mask", model=NAME)  # <- unpinned-download medium
        timm.create_model("hf_hub:owner/net")  # <- unpinned-download medium

        AutoModel.from_pretrained(NAME, revision=PINNED), AutoModel.from_pretrained(NAME, revision=args.at)
        AutoModel.from_pretrained("./net"), AutoModel.from_pretrained("/models/net")
        AutoModel.from_pretrained("saved"), AutoModel.from_pretrained(f"{out}/checkpoint-500")
        AutoModel.from_pretrained(NAME, local_files_only=True), peft.PeftModel.from_pretrained(base, "./own")
        datasets.load_dataset("json", data_files=files), torch.nn.Embedding.from_pretrained(weights)
        timm.create_model("hf_hub:owner/net@COMMIT"), timm.create_model("resnet18")
    """.replace("COMMIT", "a" * 40)
    as_marked(tmp_path, {"a.py": script, "saved/config.json": "{}"})


def test_rpc_is_one_finding_for_the_project_and_a_suppression_covers_only_its_own_call(tmp_path):
    calls = "from torch.distributed import rpc\n" + "rpc.init_rpc(name)\n" * 5
    files = {"a.py": calls, "b.py": calls, "c.py": calls}
    (finding,) = checked(tmp_path, files)["findings"]
    places = [(each["file"], each["line"]) for each in (finding, *finding["also"])]
    assert places == [(name, line) for name in files for line in range(2, 7)]

    excused = calls.replace("(name)", "(name)  # gradward: ignore[object-collective] a demo", 1)
    report = checked(tmp_path, {"a.py": excused})
    assert found(report) == {("a.py", 3, "object-collective", "high")}
    assert f"Also at {tmp_path}/a.py:4, " in str(report)


def test_what_a_file_repeats_many_times_is_said_once(tmp_path):
    script = "import pickle, torch\n" + "torch.load(path)\n" * 15 + "pickle.load(file)\n" * 2
    report = checked(tmp_path, {"a.py": script, "b.py": "import torch\ntorch.load(path)"})
    assert [(each["file"], each["line"], len(each.get("also", ()))) for each in report["findings"]] == [
        ("a.py", 17, 0),
        ("a.py", 18, 0),
        ("a.py", 2, 14),
        ("b.py", 2, 0),
    ]


def test_a_module_among_the_tests_counts_in_full_if_the_job_imports_it(tmp_path):
    files = {
        "train.py": "from test import metrics",
        "test/metrics.py": "import pickle\npickle.load(file)  # <- pickle high",
        "test/fixtures.py": "import pickle\npickle.load(file)  # <- pickle low",
        "conftest.py": "from test import fixtures",
    }
    as_marked(tmp_path, files)


def test_a_notebooks_magics_are_read_or_listed(tmp_path):
    texts = ["%%px\nimport pickle\npickle.load(a)", "%timeit -n 3 pickle.loads(b)", "%%sql\nselect 1"]
    texts.append("%%writefile run.sh\nwget http://example.org/a.tar")
    cells = [{"cell_type": "code", "source": text} for text in texts]
    report = checked(tmp_path, {"a.ipynb": json.dumps({"cells": cells})})
    assert sorted(each["message"][:6] for each in report["findings"]) == ["Cell 1", "Cell 2", "Cell 4"]
    assert "The %%sql cells of a.ipynb" in skipped(report)


@pytest.mark.parametrize(
    ("wanted", "severity"),
    [
        ("torch==2.5.1+cu121", "high"),
        ("torch>=2.0,<2.6", "high"),
        ("torch~=2.4.0", "high"),
        ("torch>=2.1", "medium"),
        ("numpy==2.0", "medium"),
        ("Torch >= 2.6", "low"),
        ("torch==2.10.0", "low"),
    ],
)
def test_a_bare_torch_load_is_ranked_by_what_is_pinned(tmp_path, wanted, severity):
    report = checked(tmp_path, {"a.py": "import torch\ntorch.load(path)", "requirements.txt": wanted})
    assert found(report, "torch-load") == {("a.py", 2, "torch-load", severity)}


def test_each_way_to_average_gradients_is_found(tmp_path):
    script = """
        import accelerate, deepspeed, lightning as L, torch, transformers
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel as DDP

        DDP(network)  # <- undefended-reduction high
        fully_shard(layer)  # <- undefended-reduction high
        fully_shard(network)
        deepspeed.initialize(model=network)  # <- undefended-reduction high
        L.Trainer(devices=1).fit(module)
        L.Trainer(strategy="ddp").fit(module)  # <- undefended-reduction high

        from flwr.serverapp.strategy import FedAvg, Krum
        FedAvg(), Krum()  # <- undefended-reduction high

        class Mine(transformers.Trainer): ...

        Mine(network)  # <- undefended-reduction medium
        accelerator = accelerate.Accelerator()
        accelerator.prepare(eval_loader)
        accelerator.prepare(network, optimizer)  # <- undefended-reduction medium

        def by_hand(network):
            dist.all_reduce(loss), dist.all_reduce(grad_norm), dist.all_reduce(weight.grad.norm())
            flat = torch.cat([each.grad.view(-1) for each in network.parameters()])
            dist.all_reduce(tensor=flat)  # <- undefended-reduction high
            dist.reduce_scatter_tensor(shard, grad_buffer)  # <- undefended-reduction high
            dist.all_gather(losses, loss.mean())
            for each in network.parameters():
                dist.all_gather(rows, each.grad)  # <- undefended-reduction high
                dist.all_reduce(each.data)  # <- undefended-reduction high
    """
    as_marked(tmp_path, {"a.py": script}, REDUCTION)


def test_protect_covers_only_the_model_that_it_is_given(tmp_path):
    script = """
        import torch
        from gradward import protect as defend
        from torch.nn.parallel import DistributedDataParallel as DDP

        artist = Artist()
        if many:
            artist = DDP(artist)
        critic = DDP(Critic())  # <- undefended-reduction high
        defend(torch.compile(artist), optimizer)
        torch.distributed.all_reduce(extra.grad)  # <- undefended-reduction high
    """
    as_marked(tmp_path, {"a.py": script}, REDUCTION)


def test_protect_counts_in_another_file_of_the_same_program(tmp_path):
    wrap = "import torch\ndef wrap(net):\n    return torch.nn.parallel.DistributedDataParallel(net)"
    files = {
        "src/job/__init__.py": "",
        "src/job/build.py": wrap,
        "src/job/safety.py": "import gradward as g\ndef defend(*parts): g.protect(*parts)",
        "src/job/run.py": "from .build import wrap\nfrom . import safety\nsafety.defend(wrap(net), sgd)",
        "train.py": "import job.run",
        "forgot.py": f"from job import safety\n{wrap}  # <- undefended-reduction high",
        "tests/test_it.py": "import forgot, gradward\ngradward.protect(forgot.wrap(net), optimizer)",
    }
    as_marked(tmp_path, files, REDUCTION)
    report = checked(tmp_path / "train.py")
    assert report["ok"]
    assert "src/job/build.py" in report["examined"]
    assert "forgot.py" not in report["examined"]


def test_a_guard_elsewhere_or_on_the_bare_model_covers_nothing(tmp_path):
    wrapped = "torch.nn.parallel.DistributedDataParallel(net)  # <- undefended-reduction high"
    files = {
        "common.py": f"import torch\ndef wrap(net): return {wrapped}",
        "safe.py": "import common, gradward\ngradward.protect(common.wrap(net), sgd)",
        "plain.py": "import common\ncommon.wrap(net)(batch).backward()",
        "serve.py": "import common\ncommon.wrap(net)(batch)",
        "early.py": f"""
            import gradward, torch
            net = torch.nn.Linear(1, 1).cuda()
            gradward.protect(net, sgd)
            {wrapped}
        """,
    }
    assert "plain.py uses it with no guard" in str(as_marked(tmp_path, files, REDUCTION))


def test_protected_trainers_pass(tmp_path):
    files = {
        "a.py": """
            import gradward, pytorch_lightning as pl
            def main():
                trainer = pl.Trainer(strategy="ddp", devices=4)
                gradward.protect(trainer)
        """,
        "b.py": """
            import accelerate, gradward
            model, optimizer = accelerate.Accelerator().prepare(model, optimizer)
            gradward.protect(model, optimizer)
        """,
        "c.py": """
            import gradward, torch
            class Job:
                def wrap(self):
                    self.model = torch.nn.parallel.DistributedDataParallel(self.model)
                def guard(self):
                    gradward.protect(self.model, self.optimizer)
        """,
        "d.py": """
            import gradward, torch
            model = Network()
            torch.distributed.fsdp.fully_shard(model)
            gradward.protect(model, optimizer)
        """,
    }
    assert as_marked(tmp_path, files, REDUCTION)["ok"]


@pytest.mark.parametrize("more", [', action="watch"', ', rule=gradward.Rule("mean")'])
def test_a_guard_that_bounds_nothing_fails(tmp_path, more):
    report = checked(tmp_path, {"a.py": protected(more=more)})
    assert found(report, "guard-off") == {("a.py", 4, "guard-off", "high")}


def test_a_notebook_is_placed_by_its_files_lines_and_a_broken_cell_hides_no_other(tmp_path):
    cells = [
        ("markdown", "pickle.load(file)"),
        ("code", "%matplotlib inline\nimport pickle as p\n!wget http://example.org/a.tar"),
        ("code", "def broken(:"),
        ("code", "x = 1\np.load(file)"),
    ]
    listed = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]
    lines = json.dumps({"cells": listed}, indent=1).split("\n")
    report = checked(write(tmp_path, {"a.ipynb": "\n".join(lines)}))
    at = {each["id"]: (lines[each["line"] - 1], each["message"]) for each in report["findings"]}
    assert at.keys() == {"pickle", "plain-http", "not-examined"}
    assert "p.load(file)" in at["pickle"][0]
    assert at["pickle"][1].startswith("Cell 4, line 2")
    assert "wget" in at["plain-http"][0]
    assert "broken" in at["not-examined"][0]


def test_a_protected_deepspeed_engine_is_no_finding(tmp_path):
    script = "import deepspeed, gradward\nengine, *_ = deepspeed.initialize(model=network)\n"
    assert found(checked(tmp_path, {"a.py": script}), "undefended-reduction")
    assert not found(checked(tmp_path, {"a.py": script + "gradward.protect(engine)"}), "undefended-reduction")
