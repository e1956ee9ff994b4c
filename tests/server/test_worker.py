"""What a worker says of the job that it took part in."""

from tests.server.jobs import parts


def test_a_worker_hears_that_the_job_it_has_finished_diverged(site, caplog):
    with site.serving(parts(lr=5), workers=1, steps=20) as job:
        site.worker("w")()
    assert f"The server says that the job has failed. {job.failure}" in caplog.text
