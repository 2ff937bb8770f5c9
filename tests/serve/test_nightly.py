"""Retraining into the folder that is being served."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from sasrec_fast import Recommender
from sasrec_fast.cli import main
from sasrec_fast.data import shop_log, write_csv

QUICK = "--dim 16 --blocks 1 --max-len 8 --batch-size 64 --lr 0.02 --epochs 4 --eval-every 4"
KILLED = (
    "import os, signal, sasrec_fast.cli as cli, sasrec_fast.cli.progress as p\n"
    "p.ProgressDisplay.end_epoch = lambda _, e: e.epoch == 2 and os.kill(os.getpid(), signal.SIGKILL)\n"
    "cli.main()"
)
REQUESTS = [
    {"history": ["laptop", "mouse"]},
    {"history": ["tent"]},
    {"user": "customer-1", "history": ["desk"]},
]


def test_ten_retrainings_under_load_fail_no_request_and_mix_no_models(served, until, tmp_path):
    log, folder, done, expected = tmp_path / "events.csv", tmp_path / "model", threading.Event(), {}
    write_csv(shop_log(200), log)
    good = log.read_text()

    def train(night):
        header, *rows = good.splitlines(keepends=True)
        export = "".join([header, *(row.replace(",", ",SKU-", 1) for row in rows)]) if night == 7 else good
        if export != log.read_text():
            log.with_suffix(".new").write_text(export)
            log.with_suffix(".new").replace(log)
        words = ["train", str(log), "--out", str(folder), "--seed", str(night), *QUICK.split()]
        if night == 4:
            assert subprocess.run([sys.executable, "-c", KILLED, *words]).returncode == -signal.SIGKILL
        else:
            assert CliRunner().invoke(main, words).exit_code == (night == 7)
        model = Recommender.load(folder)
        model.use_log(shop_log(200))
        expected[model.version] = [dict(model.recommend(**fields)) for fields in REQUESTS]
        return model.version

    def traffic(client, path, fields):
        answers = []
        while not done.wait(0.02):
            answers.append(client.post(path, json=fields).raise_for_status().json())
        return answers

    train(0)
    with served(folder, "--data", log, "--workers", 2) as server, ThreadPoolExecutor() as pool:

        def health():
            return server.client.get("/health").json()

        singles = pool.submit(traffic, server.client, "/recommend", REQUESTS[0])
        batches = pool.submit(traffic, server.client, "/recommend/batch", {"requests": REQUESTS * 44})
        try:
            for night in range(1, 11):
                wanted = train(night), "stale" if night == 7 else "ok"
                if night % 3:
                    server.process.send_signal(signal.SIGHUP)
                until(lambda: ((found := health())["model"], found["status"]) == wanted)  # noqa: B023
        finally:
            done.set()

    assert len(expected) == 9 and len({answer["model"] for answer in singles.result()}) > 4
    for batch in [
        {"answers": [answer], "model": answer["model"]} for answer in singles.result()
    ] + batches.result():
        for place, answer in enumerate(batch["answers"]):
            scores = list(expected[batch["model"]][place % len(REQUESTS)].values())
            assert [row["score"] for row in answer["items"]] == pytest.approx(scores, abs=1e-4)
            assert answer["model"] == batch["model"]
