"""A training script in the style of pmixer/SASRec.pytorch. Only the import line is ours.

It reads data/NAME.txt, with one "user item" pair a line:

    python examples/drop_in.py ml-1m
    python examples/drop_in.py games --maxlen 50 --dropout_rate 0.5
"""

import argparse
import copy
import math
import time

import numpy as np
import torch

from sasrec_fast.compat import SASRec, WarpSampler, data_partition, evaluate, evaluate_valid


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset")
    defaults = {"hidden_units": 50, "num_blocks": 2, "num_heads": 1, "maxlen": 200, "dropout_rate": 0.2}
    defaults |= {"batch_size": 128, "lr": 0.001, "l2_emb": 0.0, "num_epochs": 200, "eval_every": 10}
    for name, default in (defaults | {"seed": 0, "device": "cpu"}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument(
        "--patience", type=int, default=math.inf, help="stop after so many epochs with no gain"
    )
    parser.add_argument("--out", help="a file for the best state_dict, which the original class can load")
    return parser.parse_args(arguments)


def train_step(model, optimizer, batch, l2_emb):
    users, seqs, pos, neg = batch
    pos_logits, neg_logits = model(users, seqs, pos, neg)
    real = np.nonzero(pos)
    pos_logits, neg_logits = pos_logits[real], neg_logits[real]
    bce = torch.nn.functional.binary_cross_entropy_with_logits
    loss = bce(pos_logits, torch.ones_like(pos_logits)) + bce(neg_logits, torch.zeros_like(neg_logits))
    if l2_emb:
        loss = loss + l2_emb * sum(table.square().sum() for table in model.item_emb.parameters())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main(arguments=None):
    args = parse(arguments)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    dataset = train, _, _, user_num, item_num = data_partition(args.dataset)
    sampler = WarpSampler(train, user_num, item_num, batch_size=args.batch_size, maxlen=args.maxlen)

    model = SASRec(user_num, item_num, args).to(args.device)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.xavier_normal_(parameter.data)
    model.item_emb.weight.data[0] = 0
    model.pos_emb.weight.data[0] = 0
    # On sparse data Adam is most of a step, so its fused form, the same update, is worth asking for.
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr, betas=(0.9, 0.98), fused=True)

    steps, start = math.ceil(len(train) / args.batch_size), time.perf_counter()
    best_ndcg, best_epoch, best_weights = -1.0, 0, model.state_dict()
    for epoch in range(1, args.num_epochs + 1):
        model.train()
        loss = np.mean(
            [train_step(model, optimizer, sampler.next_batch(), args.l2_emb) for _ in range(steps)]
        )
        if epoch % args.eval_every == 0 or epoch == args.num_epochs:
            ndcg, hr = evaluate_valid(model.eval(), dataset, args)
            seconds = time.perf_counter() - start
            print(
                f"epoch {epoch}, {seconds:.0f} s: loss {loss:.4f}, valid NDCG@10 {ndcg:.4f}, HR@10 {hr:.4f}"
            )
            if ndcg > best_ndcg:
                best_ndcg, best_epoch, best_weights = ndcg, epoch, copy.deepcopy(model.state_dict())
            elif epoch - best_epoch >= args.patience:
                break
    sampler.close()

    model.load_state_dict(best_weights)
    ndcg, hr = evaluate(model.eval(), dataset, args)
    print(f"test, with the weights of epoch {best_epoch}: NDCG@10 {ndcg:.4f}, HR@10 {hr:.4f}")
    if args.out:
        torch.save(best_weights, args.out)
    return ndcg, hr


if __name__ == "__main__":
    main()
