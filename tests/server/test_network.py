"""Broken links and hostile peers, over real TLS."""

import contextlib
import socket
import threading

import grpc
import pytest
import torch
from torch import nn

import gradward
from gradward._server.identity.credentials import Credentials
from gradward._server.protocol import wire
from gradward._server.runtime import service
from tests.server.jobs import WAIT, loss_on, parts, together, until
from tests.server.relay import Relay


def wide():
    model = nn.Linear(1000, 600, bias=False)
    nn.init.zeros_(model.weight)
    return model


def plain_sgd(make):
    model = make()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=1)}


def send(worker, value):
    _, model, optimizer = worker
    model.weight.grad = torch.full_like(model.weight, value)
    optimizer.step()
    return model.weight.unique().tolist()


def test_a_link_cut_during_the_upload_or_just_after_counts_the_gradient_once(site):
    with (
        site.serving(plain_sgd(wide), workers=2, steps=2, guard={"rule": "mean"}) as job,
        contextlib.closing(Relay(site.address)) as relay,
    ):
        shaky, steady = site.connect("a", wide, relay.address), site.connect("b", wide)
        relay.budget = 1_500_000
        assert together(lambda: send(shaky, 2), lambda: send(steady, 4)) == [[-3]] * 2
        assert relay.cuts == 1

        def cut_then_send():
            until(lambda: "a" in job.inbox.whole)
            relay.cut()
            until(lambda: relay.cuts == 2)
            return send(steady, 4)

        assert together(lambda: send(shaky, 2), cut_then_send) == [[-6]] * 2
    assert not site.records("named", "turned_away", "late")


def test_idle_connections_may_be_cut_while_a_worker_computes(site):
    def compute_slowly(link, model):
        cuts = relay.cuts
        until(lambda: relay.cuts > cuts)

    with site.serving(workers=1, steps=2), contextlib.closing(Relay(site.address, idle=0.5)) as relay:
        site.worker("w", compute_slowly, address=relay.address)()
    assert [record["data"]["absent"] for record in site.records("step")] == [[], []]


def test_steps_close_without_a_silent_worker_and_the_others_hear_of_a_lost_quorum(site, monkeypatch):
    monkeypatch.setattr(service, "POLL_SECONDS", 0.1)
    with site.serving(workers=4, steps=100, deadline=0.5) as job:
        silent = site.connect("silent")[0]
        together(*site.workers(3, stop_at=3))
        assert job.step == 3
        until(lambda: job.lacks_quorum)
        link, model, optimizer = site.connect("w1", timeout=2)
        loss_on(model, "w1", 3).backward()
        with pytest.raises(gradward.QuorumError, match=r"Gave up after 2 s.*No quorum at step 3"):
            optimizer.step()
        assert job.step == 3
        silent.close()
        link.close()
    assert site.records("late")[0]["workers"] == ["silent"]


def test_a_server_that_is_not_there_is_given_up_on_with_advice(site):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(gradward.WorkerLostError, match=r"Gave up after 0.3 s.*Check that it runs"):
            site.connect("w", address=f"127.0.0.1:{unused.getsockname()[1]}", timeout=0.3)


def raw(site, name):
    own = Credentials.load(site.credentials(name))
    return grpc.secure_channel(
        site.address, grpc.ssl_channel_credentials(own.ca_pem, own.key_pem, own.chain_pem)
    )


def test_there_is_no_way_in_without_a_certificate(site):
    anonymous = grpc.ssl_channel_credentials(site.authority.ca_pem)
    with site.serving() as job:
        for channel in grpc.insecure_channel(site.address), grpc.secure_channel(site.address, anonymous):
            with channel, pytest.raises(grpc.RpcError) as caught:
                list(channel.stream_stream(wire.METHOD)(iter([wire.encode(op="blueprint")]), timeout=WAIT))
            assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        assert not job.members.joined


def test_oversized_compressed_and_hanging_calls_do_not_hold_the_job_up(site):
    over = threading.Event()

    def hang(*frames):
        yield from frames
        over.wait(WAIT)

    with site.serving(workers=4, steps=3, deadline=0.3) as job, contextlib.ExitStack() as stack:
        stack.callback(over.set)
        host, _, port = site.address.rpartition(":")
        for junk in b"", b"\x16\x03\x01", b"GET / HTTP/1.1\r\n\r\n":
            stack.enter_context(socket.create_connection((host, port), WAIT)).sendall(junk)
        call = stack.enter_context(raw(site, "bad")).stream_stream(wire.METHOD)
        for frame, compression in (bytes(wire.CHUNK + 1), None), (bytes(1000), grpc.Compression.Gzip):
            with pytest.raises(grpc.RpcError):
                list(call(iter([frame]), timeout=WAIT, compression=compression))
        schema = job.learner.schema
        header = wire.encode(op="exchange", blueprint=schema.digest, run=job.run, step=0, bytes=36)
        hanging = [call(hang(*frames), timeout=WAIT) for frames in [(), (header,)] * 5]
        until(lambda: sum(each.done() for each in hanging) == 7)
        together(*site.workers(3))
        assert job.finished
    assert not site.records("named")


def test_a_second_server_cannot_take_the_port_or_the_folder(site):
    with site.serving():
        with pytest.raises(gradward.ConfigError, match="port is taken"), site.serving(run_dir="other"):
            pass
        with pytest.raises(gradward.ConfigError, match="audit"), site.serving(listen="127.0.0.1:0"):
            pass


def test_a_call_that_ends_early_is_no_offence(site):
    with site.serving(parts(wide)) as job, site.client("w") as client:
        schema = job.learner.schema
        fields = {
            "blueprint": schema.digest,
            "run": job.run,
            "step": 0,
            "bytes": schema.submission_bytes,
        }
        with (
            pytest.raises(gradward.RefusedError, match="ended before"),
            client.call(WAIT, [bytes(wire.CHUNK)], op="exchange", **fields),
        ):
            pass
        assert not job.inbox.whole
    assert not site.records("turned_away")
