"""Run folders, made by a real guard or written record by record."""

from dataclasses import asdict

from gradward import Event, Guard, Verdict
from gradward._evidence import write_report
from tests.evidence.audit import logs
from tests.streams import play, stream

SUMMARY = {"mode": "collective", "tolerance": 1}
NAMED = "A fault or an attack"


def guarded(folder, tamper=None, steps=60, workers=7, state=None, before_step=None, **keywords):
    guard = Guard(workers, run_dir=folder, seed=0, **keywords)
    if state is not None:
        guard.load_state_dict(state)

    def prepare(step, rows):
        if before_step:
            before_step(guard, step)
        if tamper:
            tamper(step, rows)

    play(guard, stream(guard.summary()["n"], steps), prepare)
    guard.close()
    return guard


def observing(guard, step):
    guard.observe(loss=1 + 0.01 * (step % 3))


def saving_in(folder, states=None):
    def save(guard, step):
        if step % 10 == 0:
            (folder / f"{step}.pt").write_text(str(step))
            guard.note_checkpoint(folder / f"{step}.pt")
            if states is not None:
                states[step] = guard.state_dict()

    return save


def named(worker, since, step):
    verdict = Verdict(worker, since, step, "distance", "it is far off", ())
    return Event("named", step, str(verdict), (worker,), asdict(verdict))


def keep(job, rank, events, local=(), **options):
    """One writer's log. The `local` events are its own word, which verification does not compare."""
    log = logs.begin(
        job.folder, rank=rank, first=logs.start(rank, summary=SUMMARY), **job.options(rank) | options
    )
    for event in events:
        log.append(event, shared=not any(event is each for each in local))
    log.close(logs.END)


def said(folder, **options):
    """The short answers, and the advice as one text."""
    report = write_report(folder, **options)
    return [answer.short for answer in report.answers.values()], " ".join(report.advice)
