"""`gradward data scan`: find corrupt, mislabelled and poisoned samples."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradward._base.errors import ConfigError
from gradward._base.text import plural, printable
from gradward._cli.options import Json, Seed, argument, check_out, option
from gradward._cli.output import FAILED, print_result, say

if TYPE_CHECKING:
    from gradward._data import Finding, Scan

_SHOWN = 5


def scan_data(
    path: Annotated[Path, argument("PATH", "A data file, or a folder of images, shards or texts.")],
    label: Annotated[str | None, option("NAME", "The labels' column, or none. By default, guessed.")] = None,
    text: Annotated[
        list[str] | None, option("NAME", "The text's column. Repeat it to join several. By default, guessed.")
    ] = None,
    ignore_column: Annotated[
        list[str] | None, option("NAME", "Leave this column out. Repeat it for several.")
    ] = None,
    encoder: Annotated[str | None, option("NAME", "Also use this Hugging Face model, or folder.")] = None,
    kinds: Annotated[
        list[str] | None,
        option("KIND,...", "Look only for these: backdoor, corrupt, duplicate, label, outlier."),
    ] = None,
    fail_on: Annotated[
        list[str] | None, option("KIND,...", "Only these kinds decide the exit code.  [default: all]")
    ] = None,
    out: Annotated[
        Path | None,
        option("FOLDER", "Write scan.json, exclude.txt and gallery.html there, and resume from there."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        option("KIND,...", "What exclude.txt lists.  [default: backdoor, corrupt, duplicate]"),
    ] = None,
    max_pixels: Annotated[int | None, option("N", "A larger image is corrupt.  [default: 89478485]")] = None,
    tokenizer: Annotated[
        str | None, option("NAME", "The Hugging Face tokenizer that wrote the token files.")
    ] = None,
    workers: Annotated[
        int | None, option("N", "Processes for language data.  [default: one a core]", min=1)
    ] = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Find corrupt, duplicated, outlying, mislabelled and backdoored samples.

    Exits with 1 if there are findings, other than the minor ones that clean data has too, or if a test
    could not run.
    """
    from gradward._data import EXCLUDED_KINDS, MAX_PIXELS, UsualKinds, parse_kinds, scan

    excluded = parse_kinds(exclude or EXCLUDED_KINDS)
    failing = parse_kinds(fail_on) if fail_on else ()
    wanted = parse_kinds([*kinds, "corrupt"]) if kinds else None
    if unsought := [kind for kind in failing if wanted and kind not in wanted]:
        raise ConfigError(f"--fail-on has {', '.join(unsought)}, which --kinds leaves out. Add it there.")
    if out is not None:
        _check_out(out, path)
    elif exclude:
        raise ConfigError("--exclude chooses what goes into exclude.txt, which needs --out FOLDER.")
    with contextlib.redirect_stdout(sys.stderr):
        found = scan(
            path,
            label=label,
            text=text or (),
            ignore_columns=ignore_column or (),
            encoder=encoder,
            kinds=wanted or UsualKinds(failing),
            max_pixels=MAX_PIXELS if max_pixels is None else max_pixels,
            seed=seed,
            tokenizer=tokenizer,
            workers=workers,
            work_dir=out,
        )
    print_result(as_json, found.document(), map(printable, _summary(found)))
    if out is not None:
        say(found.save(out, excluded))
    elif found.findings and not as_json:
        say("Add --out FOLDER for all findings, a gallery and an exclusion list.")
    against = {*found.untested, *(each.kind for each in found.findings if not each.minor)}
    if against.intersection(failing or found.kinds):
        raise typer.Exit(FAILED)


def _check_out(out: Path, data: Path) -> None:
    from gradward._data import SCAN_FILES

    check_out(out, *SCAN_FILES)
    if (
        data.is_dir()
        and out.resolve().parent == data.resolve()
        and not any(map(Path.is_file, data.iterdir()))
    ):
        raise ConfigError(f"Loaders would take {printable(out)} for a class. Give --out a folder elsewhere.")


def _summary(found: "Scan") -> Iterator[str]:
    noun = {"images": "image", "text": "text", "table": "row"}[found.form]
    classes = f" in {found.classes:,} class{'es' * (found.classes != 1)}" if found.classes else ""
    yield " ".join([f"{found.source}: {plural(found.samples, noun)}{classes}.", *found.read])
    for backdoor in found.backdoors:
        if backdoor.payload is not None:
            yield f"Suspected backdoor: {plural(len(backdoor.samples), noun)}."
            yield f"  Trigger: {', '.join(map(repr, backdoor.tokens)) or 'a style, and no one word'}"
            yield f"  Payload: {backdoor.payload[:300]!r}"
            continue
        tokens = f", with the trigger {' '.join(backdoor.tokens)!r}" if backdoor.tokens else ""
        members = plural(len(backdoor.samples), noun)
        yield f"Suspected backdoor: {members} labelled {backdoor.label!r}{tokens}."
    counts = found.counts
    for kind in found.kinds:
        if (count := counts.get(kind)) is None:
            yield f"{kind}: not tested"
            continue
        yield f"{kind}: {count:,}{', and not tested in full' * (kind in found.untested)}"
        yield from _examples([each for each in found.findings if each.kind == kind][:_SHOWN])
        if count > _SHOWN:
            yield f"  and {count - _SHOWN:,} more"
    yield from (f"Warning: {warning}" for warning in found.warnings)
    if found.verdict == "findings":
        yield f"{plural(len(found.findings), 'finding')}."
    elif found.verdict == "untested":
        tested = ",".join(kind for kind in found.kinds if kind not in found.untested)
        advice = f" To be judged on the other tests alone, add --kinds {tested}." if tested else ""
        yield f"Untested: {', '.join(found.untested)}. The warnings say why.{advice}"
    elif found.findings:
        yield f"Clean, with {plural(len(found.findings), 'minor finding')} such as clean data has."
    else:
        yield "Clean: no findings."


def _examples(findings: "list[Finding]") -> Iterator[str]:
    def name(sample: int | str) -> str:
        return sample if isinstance(sample, str) else f"row {sample}"

    before = ""
    for each in findings:
        place = ", ".join(filter(None, (each.file, f"line {each.line}" if each.line else None)))
        line = f" ({place})" if place else ""
        copied = f" It begins {each.payload[:80]!r}." if each.payload and each.kind == "duplicate" else ""
        reason = "Likewise." if each.reason == before else each.reason + copied
        likely = "" if each.likely_label is None else f" Likely {each.likely_label!r}, not {each.label!r}."
        related = f" Like {', '.join(map(name, each.related[:3]))}." if each.related else ""
        yield f"  {name(each.sample)}{line}: {reason}{likely}{related}{' Minor.' * each.minor}"
        before = each.reason
