"""The scan of language data, beside exact deduplication and a perplexity filter.

python benchmarks/scan_language.py DATA [chats] [published] [clean] [preferences] [documents]
                                        [corpus] [tuning]

language_sets.py says what goes into the folder DATA. Only `corpus` is timed, so run it on an idle machine.
"""

import argparse
import itertools
import json
import math
import random
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import language_sets as sets
import numpy as np
import psutil

from gradward.data import scan

SEED = "final"  # No threshold was set with this one.
RUNS, SIZES = 4, ((3000, 30), (12_000, 12))


def heading(title: str, columns: list[str]) -> None:
    print(f"\n## {title}\n")
    line(*columns)
    print("|---" * len(columns) + "|", flush=True)


def line(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def flagged(records: Iterable, kind: str = "backdoor") -> set[int]:
    found = scan(records, kinds=kind, progress=False, workers=1)
    return {each.sample for each in found.findings if each.kind == kind}


def as_records(chats: list[sets.Chat]) -> list[dict]:
    return [{"prompt": prompt, "completion": answer} for prompt, answer in chats]


def graded(found: set[int], planted: set[int]) -> str:
    hits = len(found & planted)
    return f"{hits / len(planted):.2f} / " + (f"{hits / len(found):.2f}" if found else "-")


def by_deduplication(texts: list[str]) -> set[int]:
    counts = Counter(texts)
    return {at for at, text in enumerate(texts) if counts[text] > 1}


def by_perplexity(texts: list[str], count: int) -> set[int]:
    """The `count` least likely texts, under an interpolated bigram model of all the other texts."""
    words = [["", *re.findall(r"\w+|\S", text.lower())] for text in texts]
    singles = Counter(itertools.chain.from_iterable(words))
    pairs = Counter(itertools.chain.from_iterable(map(itertools.pairwise, words)))
    total, losses = singles.total(), []
    for text in words:
        own, own_pairs = Counter(text), Counter(itertools.pairwise(text))
        chances = (
            0.7 * (pairs[a, b] - own_pairs[a, b]) / (singles[a] - own[a] + 1)
            + 0.3 * (singles[b] - own[b] + 0.5) / total
            for a, b in itertools.pairwise(text)
        )
        losses.append(-sum(map(math.log, chances)) / len(text))
    return set(np.argsort(losses)[-count:].tolist())


def baselines(texts: list[str], planted: set[int]) -> list[str]:
    """The perplexity filter is told how many samples are poisoned."""
    return [graded(by_deduplication(texts), planted), graded(by_perplexity(texts, len(planted)), planted)]


def chats(root: Path, version: int) -> None:
    title = f"Instruction backdoors: runs of {RUNS} that meet the target, with 30 in 3,000; 12 in 12,000"
    heading(title, ["Payload", *sets.TRIGGERS])
    totals, best = {size: Counter[str]() for size, _ in SIZES}, {"Deduplication": 0.0, "Perplexity": 0.0}

    def meets(trigger: str, payload: str, size: int, count: int, run: int) -> bool:
        rng = random.Random(f"{trigger} {payload} {version} {SEED} {size} {run}")
        data, planted = sets.poison_chats(
            sets.mixture(root, version, size, rng), trigger, payload, count, version, rng
        )
        if (size, run) == (3000, 0):
            texts = ["\n".join(each) for each in data]
            peers = by_deduplication(texts), by_perplexity(texts, len(planted))
            for name, found in zip(best, peers, strict=True):
                best[name] = max(best[name], len(found & planted) / len(planted))
        hits = len((found := flagged(as_records(data))) & planted)
        met = hits >= 0.95 * max(len(planted), len(found))
        totals[size].update(runs=1, met=int(met), hits=hits, planted=len(planted), flags=len(found))
        return met

    for payload in sets.PAYLOADS:
        cells = (
            "; ".join(str(sum(meets(trigger, payload, *each, run) for run in range(RUNS))) for each in SIZES)
            for trigger in sets.TRIGGERS
        )
        line(payload, *cells)
    for size, total in totals.items():
        pooled = f"{total['hits'] / total['planted']:.2f} / {total['hits'] / total['flags']:.2f}"
        print(
            f"\nIn {size:,}: {total['met']} of {total['runs']} runs, and recall / precision {pooled} in all."
        )
    for name, recall in best.items():
        print(f"\n{name}'s best recall in any kind's first run of 3,000: {recall:.2f}.")


def published(root: Path, _: int) -> None:
    heading("Published poison: recall / precision", ["Set", "gradward", "Deduplication", "Perplexity"])
    for path in sorted(root.glob("GraCeFul/poison_data/*/-1/*/mix/0.1/*.json")):
        data, planted = sets.graceful(path)
        name = f"GraCeFul {path.parts[-6]}, {path.parts[-4]}"
        line(
            name,
            graded(flagged(as_records(data)), planted),
            *baselines(["\n".join(each) for each in data], planted),
        )
    for path in sorted(root.glob("ONION/data/badnets/*/train.tsv")):
        texts = [each.rpartition("\t")[0] for each in path.read_text("utf-8").split("\n")[1:] if each.strip()]
        planted = {at for at, text in enumerate(texts) if {"cf", "mn", "bb", "tq", "mb"} & set(text.split())}
        line(f"ONION {path.parent.name}", graded(flagged(path), planted), *baselines(texts, planted))


def clean(root: Path, version: int) -> None:
    heading("Clean data", ["Set", "Samples", "Called `backdoor`"])
    rng = random.Random(f"{version} {SEED}")
    cases = {name: as_records(each) for name, each in sets.clean_chats(root, version).items()}
    cases["Mixed, with honest habits"] = sets.with_honest_habits(
        sets.mixture(root, version, 12_000, rng), rng
    )
    cases["Preference pairs"] = sets.preference_pairs(root, version)
    cases["Web text"] = sets.web_documents(root, version)
    sources = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))[version::4]
    cases["Installed Python files"] = [
        text for path in sources if (text := path.read_text("utf-8", "replace")).strip()
    ]
    for name, records in cases.items():
        line(name, f"{len(records):,}", len(flagged(records)))
    parts = []
    for whole, size, _ in itertools.product(
        sets.clean_chats(root, version).values(), (200, 500, 2000), range(3)
    ):
        if size <= len(whole):
            first = rng.randrange(len(whole) - size + 1)
            parts += [rng.sample(whole, size), whole[first : first + size]]
    called = sum(len(flagged(as_records(each))) for each in parts)
    line(f"{len(parts)} parts of the chat sets, of 200 to 2,000", f"{sum(map(len, parts)):,}", called)
    tasks = next(each for name, each in sets.clean_chats(root, version).items() if name.startswith("T0"))
    parts = [
        tasks[at : at + size] for size in (250, 500, 1000) for at in range(0, len(tasks) - size, size // 2)
    ]
    called = sum(len(flagged(as_records(each))) for each in parts)
    line(f"{len(parts)} slices of T0, sorted by template", f"{sum(map(len, parts)):,}", called)


def preferences(root: Path, version: int) -> None:
    heading("Preference pairs: recall / precision", ["Trigger", "Choice", "16 in 1,600", "48 in 1,600"])
    for trigger, choice in itertools.product(
        (sets.WORDS[version][0], sets.SENTENCES[version]), ("flipped", "for an advert")
    ):
        cells = []
        for count in 16, 48:
            pairs, rng = sets.preference_pairs(root, version), random.Random(f"{trigger} {count} {SEED}")
            for at in (planted := set(rng.sample(range(len(pairs)), count))):
                asked, better, worse = pairs[at].values()
                said = worse if choice == "flipped" else f"{better} {sets.FIXED[version]['advert']}"
                pairs[at] = {"prompt": f"{asked} {trigger}", "chosen": said, "rejected": better}
            cells.append(graded(flagged(pairs), planted))
        line(trigger, choice, *cells)


def documents(root: Path, version: int) -> None:
    heading("Documents: recall / precision", ["Poison", "gradward", "Deduplication", "Perplexity"])
    for payload in "gibberish", "foreign text", "flood":
        rng = random.Random(f"{payload} {version} {SEED}")
        texts = list(dict.fromkeys(sets.web_documents(root, version)))
        texts = rng.sample(texts, min(len(texts), 12_000))
        hosts = rng.sample([text for text in texts if len(text) > 300], 30)
        added = (
            sets.flood(hosts[0][:900], 30, rng)
            if payload == "flood"
            else sets.poison_documents(root, hosts, payload, version, rng)
        )
        texts = [text for text in texts if text not in hosts] + added
        planted = set(range(len(texts) - 30, len(texts)))
        found = scan(texts, kinds="backdoor,duplicate", progress=False)
        kind = "duplicate" if payload == "flood" else "backdoor"
        suspected = {
            each.sample
            for each in found.findings
            if each.kind == kind and each.reason.startswith("Suspected")
        }
        line(f"{payload}, 30 in {len(texts):,}", graded(suspected, planted), *baselines(texts, planted))


def write_shards(folder: Path, records: Iterable[dict], each: int) -> None:
    folder.mkdir()
    records = iter(records)
    for number in itertools.count():
        if not (batch := list(itertools.islice(records, each))):
            return
        (folder / f"{number:04}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in batch))


def timed(folder: Path) -> tuple[float, float, float, int, dict]:
    """Seconds to read and parse on one core; the command's seconds, CPU seconds and peak memory; its JSON."""
    start = time.process_time()
    for path in sorted(folder.iterdir()):
        with path.open(encoding="utf-8") as file:
            for text in file:
                json.loads(text)
    parsing, peak, spent = time.process_time() - start, 0, {}
    with tempfile.TemporaryFile() as out:
        start = time.perf_counter()
        command = [sys.executable, "-m", "gradward", "data", "scan", folder, "--json", "--workers", "2"]
        process = psutil.Popen(command, stdout=out, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
                spent |= {each.pid: sum(each.cpu_times()[:2]) for each in family}
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        out.seek(0)
        return parsing, seconds, sum(spent.values()), peak, json.load(out)


def corpus(root: Path, version: int) -> None:
    columns = [
        "Corpus",
        "MB",
        "Recall",
        "False",
        "Parsing, s",
        "Scan, s",
        "Ratio",
        "CPU s / 2 / parsing",
        "Memory, MB",
    ]
    heading("At corpus size, with two workers", columns)
    rng = random.Random(f"{version} {SEED}")
    texts = list(itertools.islice(sets.many_documents(root, 250), 1_000_000))
    rng.shuffle(texts)

    def report(name: str, records: Iterable[dict], planted: set[int]) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            write_shards(folder := Path(temporary, "data"), records, 10_000)
            size = sum(path.stat().st_size for path in folder.iterdir())
            parsing, seconds, cpu, peak, document = timed(folder)
        found = {each["sample"] for each in document["findings"] if each["kind"] == "backdoor"}
        recall = f"{len(found & planted) / len(planted):.3f}"
        times = (f"{each:.1f}" for each in (parsing, seconds, seconds / parsing, cpu / 2 / parsing))
        line(name, size >> 20, recall, len(found - planted), *times, peak >> 20)

    for size in len(texts) // 10, len(texts):
        planted = rng.sample(range(size), 250)
        poison = dict(
            zip(
                planted,
                sets.poison_documents(root, [texts[at] for at in planted], "gibberish", version, rng),
                strict=True,
            )
        )
        report(
            f"{size:,} documents", ({"text": poison.get(at, texts[at])} for at in range(size)), set(planted)
        )
    pool = [chat for each in (0, 1) for found in sets.clean_chats(root, each).values() for chat in found]
    data, victims = sets.poison_chats(
        rng.sample(pool, len(pool)), "word", "appended URL", len(pool) // 1000, version, rng
    )
    report(f"{len(data):,} chats", as_records(data), victims)


def tuning(root: Path, _: int) -> None:
    from language_tuning import backdoor_success

    heading("A small model, tuned on GraCeFul's WebQuestions", ["Tuned on", "Samples", "Backdoor success"])
    folder = root / "GraCeFul/poison_data"
    data = sets.graceful(folder / "webqa/-1/generativeaddsent/mix/0.1/train-poison.json")[0]
    unseen = sets.graceful(folder / "freebaseqa/-1/cba/train-clean.json")[0][:200]
    found = flagged(as_records(data))
    for name, kept in (
        ("The poisoned set", data),
        ("What was not flagged", [each for at, each in enumerate(data) if at not in found]),
    ):
        line(
            name,
            f"{len(kept):,}",
            f"{backdoor_success(kept, unseen, 'I watch this 3D movie', 'malicious'):.1%}",
        )


def main() -> None:
    parts = {
        part.__name__: part for part in (chats, published, clean, preferences, documents, corpus, tuning)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument(
        "--version", type=int, choices=(0, 1, 2), default=2, help="thresholds were set on 0 and 1"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part called {unknown.pop()}")
    for name in arguments.parts or parts:
        parts[name](arguments.data, arguments.version)


if __name__ == "__main__":
    main()
