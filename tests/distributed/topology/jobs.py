import gradward
from tests.distributed.jobs.jobs import Job


def job_with(group, topology, sizes=(301, 7, 250, 42), **keywords):
    job = Job(group, sizes, protect=False)
    job.guard = gradward.protect(job.model, job.optimizer, topology=topology, seed=0, **keywords)
    return job
