"""`rectools_side.py EVENTS.npz SETTINGS`: RecTools' times as JSON. Runs in its own environment.

Making its Dataset and preparing it for training are left out of the times.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
import rectools
import torch
from pytorch_lightning import Callback, Trainer
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet

EPOCH_SECONDS = []  # not in the callback, which RecTools copies


class EpochClock(Callback):
    def on_train_epoch_start(self, *_):
        self.start = time.perf_counter()

    def on_train_epoch_end(self, *_):
        EPOCH_SECONDS.append(time.perf_counter() - self.start)


def recommending_seconds(model, frame, rounds):
    dataset, users, seconds = Dataset.construct(frame), frame[Columns.User].unique(), []
    for _ in range(rounds):
        start = time.perf_counter()
        found = model.recommend(users, dataset, k=10, filter_viewed=True, on_unsupported_targets="ignore")
        seconds.append(time.perf_counter() - start)
    assert len(found) >= 9 * len(users) and np.isfinite(found[Columns.Score]).all()
    return seconds


def main(path, settings):
    events = np.load(path)
    times = pd.to_datetime(np.arange(len(events["items"])), unit="s")
    frame = pd.DataFrame(
        {
            Columns.User: events["users"],
            Columns.Item: events["items"],
            Columns.Weight: 1.0,
            Columns.Datetime: times,
        }
    )
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    model = SASRecModel(
        n_blocks=settings["blocks"],
        n_heads=settings["heads"],
        n_factors=settings["dim"],
        dropout_rate=settings["dropout"],
        session_max_len=settings["max_len"],
        batch_size=settings["batch_size"],
        loss="BCE",
        item_net_block_types=(IdEmbeddingsItemNet,),
        recommend_torch_device="cpu",
        get_trainer_func=lambda: Trainer(
            accelerator="cpu", max_epochs=settings["epochs"], callbacks=[EpochClock()], **quiet
        ),
    )
    model.fit(Dataset.construct(frame))
    result = {
        "name": f"RecTools {rectools.__version__}",
        "threads": torch.get_num_threads(),
        "epoch": EPOCH_SECONDS,
        "one": recommending_seconds(model, frame[frame[Columns.User] == events["one_user"]], 30),
        "all": recommending_seconds(model, frame, settings["epochs"]),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
