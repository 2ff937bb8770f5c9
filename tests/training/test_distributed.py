"""Several processes on loopback. Starting one takes seconds, so each test makes its processes count."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from threading import Barrier

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file

from sasrec_fast import InputError
from sasrec_fast.cli import main
from sasrec_fast.data import Shape, generate, write_csv
from sasrec_fast.ops.definition.adam import Gradients
from sasrec_fast.training import distributed_meeting as meeting
from sasrec_fast.training import loop
from sasrec_fast.training.distributed import (
    TIMEOUT_SETTING,
    PeerError,
    ProcessTeam,
    check_agreement,
    processes,
)
from sasrec_fast.training.distributed_local import SharedMemory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")

PATIENCE = 120  # seconds; only a hang takes this long
# 41 users in batches of 8 leave one window for the last, so some rank's share of it is empty. Adam's epsilon
# is large, or it would magnify the rounding that differs with the number of processes.
SETTINGS = {"preset": "paper-sparse", "dim": 8, "blocks": 1, "max_len": 12, "batch_size": 8, "dropout": 0.3}
SETTINGS |= {"lr": 0.01, "adam_eps": 1e-3, "activation": "gelu", "patience": 0}
TRAIN = ["--json", *(f"--set={name}={value}" for name, value in SETTINGS.items())]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "events.csv"
    write_csv(generate(Shape(users=41, items=60, events=500, shortest=5)), path)
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def start():
    """Starts a Python process, and ends it with the test."""
    started = []

    def one(*arguments, **environment):
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {name: str(value) for name, value in environment.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        started.append(process)
        return process

    yield one
    for process in started:
        process.terminate()  # which torchrun passes on to its workers
        process.send_signal(signal.SIGCONT)
        process.communicate(timeout=PATIENCE)


@pytest.fixture
def workers(start):
    """Ranks with the environment that torchrun gives, but with no agent to stop the others when one dies."""

    def team(size, *arguments, **environment):
        environment |= {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [start(*arguments, RANK=rank, **environment) for rank in range(size)]

    return team


def finished(process, status=0):
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, errors
    assert "Traceback" not in errors
    return output, errors


def alone(log, out, *flags):
    result = CliRunner().invoke(main, ["train", str(log), "--out", str(out), *TRAIN, *map(str, flags)])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_same_run(report, folder, expected, expected_folder):
    assert report["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert report["best_epoch"] == expected["best_epoch"]
    assert (report["validation"], report["test"]) == (expected["validation"], expected["test"])
    weights = (load_file(next(path.glob("weights*.safetensors"))) for path in (folder, expected_folder))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-4)


def wait_for(condition, team):
    for _ in range(PATIENCE * 200):
        if condition():
            return
        assert all(process.poll() is None for process in team), team[0].communicate(timeout=PATIENCE)
        time.sleep(0.005)
    pytest.fail("the run never got that far")


def test_two_torchrun_nodes_train_as_one_process_does(start, log, tmp_path, tmp_path_factory):
    flags = ("--epochs", 4, "--eval-every", 1, "--lazy-adam", "--clip", 0.5)
    flags += ("--set", "init=transitions", "--time-limit", 1e9)
    launch = ("-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1)
    launch += ("--master-addr", "127.0.0.1", "--master-port", free_port())
    # The workers' stderr is kept apart: torchrun logs a traceback of its own if node 0 exits a moment early.
    logs = tmp_path_factory.mktemp("torchrun")
    nodes = []
    for node, out in enumerate([tmp_path / "first", tmp_path / "second"]):
        own = ("--node-rank", node, "--redirects", 2, "--log-dir", logs / str(node))
        nodes.append(start(*launch, *own, "-m", "sasrec_fast", "train", log, "--out", out, *TRAIN, *flags))
    (report, _), (silence, _) = ends = [node.communicate(timeout=PATIENCE) for node in nodes]
    errors = [path.read_text() for path in sorted(logs.rglob("stderr.log"))]
    assert [node.returncode for node in nodes] == [0, 0], (ends, errors)
    progress, no_progress = errors
    assert "Traceback" not in progress + no_progress
    assert "2 processes" in progress and "epoch" not in no_progress and not silence
    assert [path.name for path in tmp_path.iterdir()] == ["first"]
    expected = alone(log, tmp_path / "alone", *flags)
    assert_same_run(json.loads(report), tmp_path / "first", expected, tmp_path / "alone")


def test_ranks_agree_on_features_types_and_times(workers, tmp_path):
    rows = (
        f"{n % 41},{n * n % 59},{n**2},{'buy' if n % 3 else 'view'},k{n * n % 59 % 5} s{n * n % 59 % 7}\n"
        for n in range(500)
    )
    (log := tmp_path / "events.csv").write_text("user,item,time,event,title\n" + "".join(rows))
    flags = ("--epochs", 3, "--items", log, "--target-event", "buy", "--times")
    team = workers(2, "-m", "sasrec_fast", "train", log, "--out", tmp_path / "team", *TRAIN, *flags)
    (output, _), _ = map(finished, team)
    report = json.loads(output)
    expected = alone(log, tmp_path / "alone", *flags, "--backend", "torch")
    assert (tmp_path / "team" / "features.safetensors").exists() and report["settings"]["aim"] == "buy"
    assert_same_run(report, tmp_path / "team", expected, tmp_path / "alone")


def test_a_run_outlives_a_killed_worker_a_frozen_one_and_ctrl_c(workers, log, tmp_path):
    """Each time it resumes on another number of processes, and it ends as an unbroken run does."""
    out, work = tmp_path / "model", tmp_path / "model.training"
    command = ("-m", "sasrec_fast", "train", log, "--out", out, *TRAIN, "--eval-every", 0, "--resume")
    command += ("--epochs", 20_000, "--lr", 0.001)

    def epochs():
        return len((work / "metrics.jsonl").read_bytes().splitlines())

    def resumed(size, **environment):
        before = (work / "metrics.jsonl").stat().st_mtime_ns
        team = workers(size, *command, **environment)
        wait_for(lambda: (work / "metrics.jsonl").stat().st_mtime_ns > before, team)
        return team

    team = workers(2, *command, LOCAL_WORLD_SIZE=2)
    wait_for((work / "checkpoint.safetensors").exists, team)
    team[1].kill()
    assert "lost one of their number" in finished(team[0], status=1)[1]

    team = resumed(2, **{TIMEOUT_SETTING: 15})
    team[1].send_signal(signal.SIGSTOP)  # as silent as a machine whose cable is pulled
    errors = finished(team[0], status=1)[1]
    assert "no checkpoint" not in errors and "lost one of their number" in errors
    team[1].kill()

    team = resumed(3, LOCAL_WORLD_SIZE=3)
    reached = epochs()
    wait_for(lambda: epochs() > reached + 1, team)
    team[2].send_signal(signal.SIGINT)
    assert "interrupted" in finished(team[2], status=130)[1]
    stored = (work / "checkpoint.safetensors").read_bytes()  # torchrun would now end the others
    assert all("interrupted" in finished(process, status=130)[1] for process in team[:2])
    assert (work / "checkpoint.safetensors").read_bytes() == stored

    flags = ("--eval-every", 0, "--epochs", epochs() + 3, "--lr", 0.001)
    report, expected = alone(log, out, *flags, "--resume"), alone(log, tmp_path / "alone", *flags)
    assert report["loss"] != expected["loss"]  # so the sums of several processes are in it
    assert_same_run(report, out, expected, tmp_path / "alone")


def test_torchrun_restarts_a_killed_worker_and_the_run_ends_as_an_unbroken_one(start, log, tmp_path):
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--max-restarts", 1)
    launch += ("--master-addr", "127.0.0.1", "--master-port", free_port())
    out, flags = tmp_path / "model", ("--epochs", 4, "--eval-every", 1)
    agent = start(*launch, __file__, "train", log, "--out", out, *TRAIN, *flags, "--resume")
    report, errors = agent.communicate(timeout=PATIENCE)
    assert agent.returncode == 0 and "exitcode: -9" in errors, errors
    assert errors.count("no checkpoint to resume from") == 1
    assert_same_run(json.loads(report), out, alone(log, tmp_path / "alone", *flags), tmp_path / "alone")


def train_with_one_kill():
    """Under torchrun, rank 1 is killed in the third epoch of the first attempt."""
    close_epoch = loop._Run.close_epoch

    def close_or_die(run):
        if (os.environ["TORCHELASTIC_RESTART_COUNT"], run.team.rank, len(run.progress.epochs)) == ("0", 1, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        close_epoch(run)

    loop._Run.close_epoch = close_or_die
    main()


def test_each_attempt_gets_its_own_keys_whatever_the_store_holds():
    store, names = torch.distributed.HashStore(), set()
    store.set("sasrec-fast/asking/2", "a rank that died while it waited")

    def meet(rank, late):
        time.sleep(0.05 * (rank == late))
        return meeting.attempt_name(store, rank, 3, timedelta(seconds=PATIENCE))

    with ThreadPoolExecutor(3) as pool:
        for late in (2, 1, 0):
            [name] = set(pool.map(meet, range(3), [late] * 3))
            names.add(name)
    assert len(names) == 3


@pytest.mark.parametrize(
    ("routes", "peer", "chosen"),
    [
        ({"first": "127.0.0.1", "own": "127.0.0.1", "10.0.0.2": "10.0.0.1"}, "10.0.0.2", "10.0.0.1"),
        ({"first": "10.0.0.2", "own": "127.0.0.1"}, "127.0.0.1", "10.0.0.2"),
        ({"first": "10.0.0.2", "own": "10.1.0.2"}, "10.0.0.1", None),
        ({"first": "127.0.0.1", "own": "127.0.0.1"}, "127.0.0.1", None),
    ],
    ids=["on the first machine", "on another", "a name that others can reach", "one machine"],
)
def test_gloo_listens_where_other_machines_reach_it(routes, peer, chosen, monkeypatch):
    assert meeting._interface_with(meeting._address_towards("127.0.0.1")) == "lo"
    monkeypatch.setenv("MASTER_ADDR", "first")
    monkeypatch.setattr(socket, "gethostname", lambda: "own")
    monkeypatch.setattr(meeting, "_address_towards", routes.__getitem__)
    monkeypatch.setattr(meeting, "_interface_with", lambda address: address)
    store = torch.distributed.HashStore()
    store.set("address/1", peer)
    assert meeting.shared_interface(store, 0, 2) == chosen


def test_what_ranks_exchange_through_gloo(workers):
    """They are on one machine, but one without shared memory."""
    for process in workers(3, __file__, LOCAL_WORLD_SIZE=3):
        finished(process)


@pytest.mark.parametrize("fate", ["dies", "freezes"])
def test_what_ranks_exchange_through_shared_memory(fate):
    """Threads stand in for processes."""
    address, others_failed = Future(), Barrier(3)

    def run(rank):
        def from_first(data):
            return address.set_result(data) if rank == 0 else address.result(PATIENCE)

        with closing(SharedMemory(rank, 3, from_first, PATIENCE)) as shared:
            team = ProcessTeam(shared, torch.device("cpu"))
            check_exchanges(team)
            if rank < 2:
                for link in shared._links * (fate == "freezes"):
                    link.settimeout(0.2)
                with pytest.raises(PeerError, match="lost one of their number"):
                    team.join(np.zeros(1))
            if fate == "freezes":
                others_failed.wait(PATIENCE)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


def check_exchanges(team):
    """Run by every rank. Each can work out what the others hold."""

    def gradients(rank, count):
        random = torch.Generator().manual_seed(100 * count + rank)
        rows = (torch.randperm(40, generator=random)[: count * rank].sort().values + 2**30).int()
        values = torch.randn(len(rows), 3, generator=random)
        return Gradients(rank + 0.5, torch.randn(7, generator=random), rows, values)

    for count in (0, 1, 15, 2, 20, 0):  # past the room kept from the step before, and back
        shares = [gradients(rank, count) for rank in range(team.size)]
        table = torch.zeros(40, 3)
        for share in shares:
            table[share.rows - 2**30] += share.values
        total = team.add_up(shares[team.rank])
        assert total.loss == 4.5 and total.rows.dtype == torch.int32
        assert (total.rows - 2**30).tolist() == table.any(1).nonzero()[:, 0].tolist()
        torch.testing.assert_close(total.values, table[total.rows - 2**30])
        torch.testing.assert_close(total.dense, sum(share.dense for share in shares))
        everyones = team.join(torch.cat([total.dense, total.values.flatten()]).numpy()).reshape(team.size, -1)
        assert (everyones == everyones[0]).all()

    poisoned = gradients(team.rank, 1)._replace(loss=np.nan if team.rank == 1 else 1.0)
    assert np.isnan(team.add_up(poisoned).loss)
    for dtype, count in ((np.int32, 1000), (np.uint8, 35), (np.float64, 0)):
        parts = [np.arange(2 * count * rank).astype(dtype)[::2] for rank in range(team.size)]
        np.testing.assert_array_equal(team.join(parts[team.rank]), np.concatenate(parts), strict=True)

    check_agreement(team, {"settings": {"dim": 8}, "checkpoint": 3})
    with pytest.raises(InputError, match="ranks 0 and 2 differ in their checkpoint"):
        check_agreement(team, {"settings": {"dim": 8}, "checkpoint": team.rank // 2})


def test_a_peer_that_never_arrives(monkeypatch, log, tmp_path):
    environment = {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    for timeout, message in (("1", "did not all arrive"), ("soon", "whole number of seconds")):
        monkeypatch.setenv(TIMEOUT_SETTING, timeout)
        result = CliRunner().invoke(main, ["train", str(log), "--out", str(tmp_path / "model")])
        assert result.exit_code == 1 and message in result.stderr


def test_a_process_alone_has_no_team(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("RANK", "0")
    with processes() as team:
        assert team is None


if __name__ == "__main__" and sys.argv[1:]:
    train_with_one_kill()
elif __name__ == "__main__":
    del os.memfd_create
    with processes() as own_team:
        check_exchanges(own_team)
        if own_team.rank == 2:
            os._exit(0)
        with pytest.raises(PeerError, match="lost one of their number"):
            own_team.join(np.zeros(1))
