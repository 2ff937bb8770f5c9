"""`adapters.py recbole|rectools LOG`: a training step in that library's own trainer, with and without us.

LOG has "user item" lines in time order. Run it where the library is installed.
The two take turns, and each figure is the best of its rounds.
"""

import sys
import tempfile
import time
from contextlib import chdir
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import torch

ROUNDS = 2
RECBOLE_USERS = 500  # writing out every prefix is slow, and a step does not depend on their number


def recbole_steps(log):
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.model.sequential_recommender import SASRec as Theirs
    from recbole.trainer import Trainer

    from sasrec_fast.compat.recbole import SASRec

    users, items = log[log[:, 0] <= RECBOLE_USERS].T
    columns = {"user_id:token": users, "item_id:token": items}
    Path("log").mkdir()
    pd.DataFrame(columns).to_csv("log/log.inter", sep="\t", index_label="timestamp:float")
    settings = {"data_path": ".", "load_col": None, "train_neg_sample_args": None, "use_gpu": False}
    config = Config(model="SASRec", dataset="log", config_dict=settings)
    batches = data_preparation(config, create_dataset(config))[0]

    def timer(kind, steps):
        trainer = Trainer(config, kind(config, batches.dataset))

        def step_seconds():
            start = time.perf_counter()
            assert np.isfinite(trainer._train_epoch(islice(batches, steps), 0))
            return (time.perf_counter() - start) / steps

        return step_seconds

    yield "its defaults", timer(Theirs, 1), timer(SASRec, 3)


def rectools_steps(log):
    from pytorch_lightning import Callback, Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel as Theirs

    from sasrec_fast.compat.rectools import SASRecModel

    columns = {"user_id": log[:, 0], "item_id": log[:, 1], "datetime": np.arange(len(log))}
    dataset, stamps = Dataset.construct(pd.DataFrame(columns).assign(weight=1.0)), []
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )

    class Clock(Callback):
        def on_train_batch_end(self, *_):
            stamps.append(time.perf_counter())

    def timer(kind, steps, settings):
        model = kind(**settings)
        model._build_model_from_dataset(dataset)
        batches = model.data_preparator.get_dataloader_train()

        def step_seconds():
            trainer = Trainer(accelerator="cpu", max_steps=steps + 1, callbacks=[Clock()], **quiet)
            trainer.fit(model.lightning_model, batches)
            return (stamps[-1] - stamps[-1 - steps]) / steps

        return step_seconds

    paper = {"n_factors": 50, "n_heads": 1, "session_max_len": 200, "loss": "BCE"}
    yield "the paper's settings", timer(Theirs, 5, paper), timer(SASRecModel, 20, paper)
    yield "its defaults", timer(Theirs, 1, {}), timer(SASRecModel, 3, {})


def main(library, data):
    log = np.loadtxt(data, int)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, *timers in {"recbole": recbole_steps, "rectools": rectools_steps}[library](log):
            theirs, ours = np.min([[timer() for timer in timers] for _ in range(ROUNDS)], 0)
            where = f"{library}, {name}, {torch.get_num_threads()} threads"
            print(
                f"{where}: {1000 * theirs:.0f} ms a step, and {1000 * ours:.0f} adapted: {theirs / ours:.1f}x"
            )


if __name__ == "__main__":
    main(sys.argv.pop(1), sys.argv.pop(1))  # RecBole would read them as its own
