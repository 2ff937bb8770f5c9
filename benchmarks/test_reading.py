"""Reading a large CSV file whose rows are in time order, so that every user's events lie far apart."""

import json

import pytest

from sasrec_fast.data import Shape, generate, write_csv

from .harness.machine import run_python

# Imports are timed too: a user waits for them.
READ = """
import json, sys, time
start = time.perf_counter()
from sasrec_fast.data import prepare, read_log
log = read_log(sys.argv[1]) if len(sys.argv) == 2 else prepare(*sys.argv[1:])
print(json.dumps([time.perf_counter() - start, log.fingerprint]))
"""
NAME = "generated, 500,000 users"


@pytest.fixture(scope="module")
def large_csv(tmp_path_factory, tiny):
    events = 20_000 if tiny else 10_000_000
    log = generate(Shape(users=events // 20, items=events // 50, events=events, repeats=True))
    path = tmp_path_factory.mktemp("reading") / "events.csv"
    write_csv(log, path)
    yield path, log.fingerprint
    path.unlink()


def timed(fingerprint, *paths):
    output, peak = run_python("-c", READ, *paths)
    seconds, found = json.loads(output)
    assert found == fingerprint
    return [seconds], peak


def test_read_csv(case, large_csv):
    path, fingerprint = large_csv
    seconds, peak = timed(fingerprint, path)
    case.record("read 10 million CSV rows", seconds, data=NAME, at_most=10)
    case.report("peak memory, reading 10 million CSV rows", peak, "GB", data=NAME, at_most=2)


@pytest.mark.full
def test_prepare_csv(case, large_csv, tmp_path):
    path, fingerprint = large_csv
    seconds, peak = timed(fingerprint, path, tmp_path / "events.log")
    case.record("prepare 10 million CSV rows", seconds, data=NAME)
    case.report("peak memory, preparing 10 million CSV rows", peak, "GB", data=NAME)
    case.record("open 10 million prepared events", timed(fingerprint, tmp_path / "events.log")[0], data=NAME)
