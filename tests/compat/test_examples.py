import runpy
from pathlib import Path

import torch

from sasrec_fast.data import shop_log

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_training_loop_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    events = (f"{user} {(user + step) % 120 + 1}\n" for user in range(1, 241) for step in range(4 + user % 6))
    Path("data/walks.txt").write_text("".join(events))
    main = runpy.run_path(str(EXAMPLES / "drop_in.py"))["main"]
    flags = "walks --maxlen 8 --hidden_units 16 --lr 0.02 --l2_emb 1e-6 --num_epochs 30 --out best.pth"
    _, hit_rate = main(flags.split())
    assert hit_rate > 0.8  # chance is 0.1
    assert torch.load("best.pth", weights_only=True)["item_emb.weight"].shape == (121, 16)


def test_the_model_of_ones_own_learns():
    losses = runpy.run_path(str(EXAMPLES / "own_model.py"))["main"](steps=40)
    assert losses[-1] < losses[0] / 4


def test_the_hstu_block_is_causal_and_learns():
    model = runpy.run_path(str(EXAMPLES / "hstu.py"))["main"](shop_log(500), epochs=12)
    assert model.report["test"]["full"]["ndcg@10"] > model.report["popularity"]["full"]["ndcg@10"]
    states = model.network([[0, 1, 2, 3], [0, 1, 2, 4], [5, 6, 7, 8]])
    torch.testing.assert_close(states[0, :3], states[1, :3])
    torch.testing.assert_close(states[:1], model.network([[0, 1, 2, 3]]))
