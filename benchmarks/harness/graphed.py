"""SASRec at stock PyTorch's best for a GPU: 16 bits, fused attention, compiled, and one graph a step."""

import gc
import math

import torch

from sasrec_fast.baselines.batching import rows_of
from sasrec_fast.baselines.tuned import Buckets, TunedLearner
from sasrec_fast.errors import InputError
from sasrec_fast.ops.definition.losses import position_losses
from sasrec_fast.ops.step import until_nan
from sasrec_fast.spec.packed import Ragged, spread

_WARM_UP_STEPS = 3  # they compile, and make the libraries' workspaces


class GraphedLearner(TunedLearner):
    """Every batch is padded on the right to one shape, so attention needs no mask.

    Batching, negatives, both passes and Adam are one CUDA graph. The host copies in each step's windows and
    rate, and waits only for the last loss. On a CPU the same step runs with no graph, for its tests.
    """

    precisions = ("fp32", "bf16", "fp16")

    def __init__(self, settings, items, users, compiler):
        super().__init__(settings, items, users)
        objective = settings.objective()
        plain = (objective.sampling, objective.sharing, settings.scores) == ("uniform", "position", "dot")
        if not plain or objective.loss not in ("bce", "gbce", "bpr"):
            raise InputError("graphed PyTorch has dot products, and uniform negatives for each position")
        self.objective = objective
        self.compiled_loss = self.batch_loss
        if compiler:
            self.compiled_loss = torch.compile(
                self.batch_loss, fullgraph=True, dynamic=False, backend=compiler
            )

    def make_optimizer(self):
        optimizer = super().make_optimizer()
        self.rate = torch.zeros((), device=self.device)
        for group in optimizer.param_groups:
            group |= {"lr": self.rate, "capturable": self.device.type == "cuda"}
        return optimizer

    def begin(self, train, team=None):
        super().begin(train, team)
        size, width = self.settings.batch_size, min(self.settings.max_len, int(train.lengths.max()) - 1)
        cells = torch.arange(size * width, device=self.device)
        self.buckets = Buckets([(size, width)], cells // width, cells % width)
        # As in `unseen_items`, but worked out once for all users.
        owners, members = self.seen.entries()
        self.unseen_below = owners << 32 | members - 1 - spread(self.seen.lengths)[1]
        self.windows = torch.zeros(4, size, dtype=torch.int64, device=self.device)
        self.last_loss = torch.zeros((), device=self.device)
        self.scaler = torch.amp.GradScaler(
            self.device.type, 2.0**10, enabled=self.settings.precision == "fp16"
        )
        self.plain_steps, self.graph = 0, None

    def plan_epoch(self, random):
        """The last batch is filled up with windows that do not count."""
        steps, size = super().plan_epoch(random), self.settings.batch_size
        slots = torch.arange(steps * size, device=self.device)
        columns = torch.stack([self.owners, self.inputs.starts, self.inputs.ends])
        table = torch.cat([columns[:, slots % self.inputs.size], (slots < self.inputs.size)[None]])
        self.epoch = table.view(4, steps, size).transpose(0, 1).contiguous()
        return steps

    def run_steps(self, start, rates, step):
        """Unlike other learners, it finds a loss that is not finite only after the last step."""
        losses = self.launch_steps(start, rates).tolist()
        return until_nan(loss if math.isfinite(loss) else math.nan for loss in losses)

    def launch_steps(self, start, rates):
        losses = torch.empty(len(rates), device=self.device)
        for index, rate in enumerate(rates):
            self.windows.copy_(self.epoch[start + index])
            self.rate.fill_(rate)
            self._launch()
            losses[index].copy_(self.last_loss)
        return losses

    def negatives(self, owners):
        """[cells, K], uniform over each owner's unseen items, or 0 where there are none."""
        shape, owners = (len(owners), self.objective.negatives), owners[:, None]
        odds = torch.rand(
            shape, dtype=torch.float32 if self.items < 2**16 else torch.float64, device=self.device
        )
        if not self.objective.exclude_seen:
            return (odds * self.items).long() + 1
        choices = self.items - (self.seen.ends[owners] - self.seen.starts[owners])
        wanted = (odds * choices).long()
        passed = (
            torch.bucketize(owners << 32 | wanted, self.unseen_below, right=True) - self.seen.starts[owners]
        )
        return (wanted + 1 + passed) * (choices > 0)

    def batch_loss(self, windows):
        network, values, (_, rows, places) = self.network, self.histories.values, self.buckets
        owners, starts, ends, counts = windows.unbind()
        hidden, events = network.cell_states(Ragged(values, starts, ends), self.buckets)
        hidden = hidden if network.final_norm is None else network.final_norm(hidden)
        targets, drawn = values[events + 1].long()[:, None], self.negatives(owners[rows])
        scores = (rows_of(self.output_table(), torch.cat([targets, drawn], 1)) * hidden[:, None]).sum(2)
        scores, counted = scores.float() / self.objective.temperature, (drawn != targets) & (drawn != 0)
        losses = position_losses(scores[:, :1], scores[:, 1:], counted, self.objective, self.items)
        real = (places < (ends - starts)[rows]) * counts[rows]
        return (losses * real).sum() / real.sum()

    def _launch(self):
        if self.device.type != "cuda":
            return self._step()
        if self.graph is None and self.plain_steps < _WARM_UP_STEPS:
            self.plain_steps += 1
            side, current = torch.cuda.Stream(), torch.cuda.current_stream()
            side.wait_stream(current)
            with torch.cuda.stream(side):
                self._step()
            return current.wait_stream(side)
        if self.graph is None:
            gc.collect()  # an earlier learner's graph, freed during the capture, would spoil it
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._step()
        return self.graph.replay()

    def _step(self):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.settings.precision)
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            loss = self.compiled_loss(self.windows)
        self.scaler.scale(loss).backward()
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.settings.clip, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.last_loss.copy_(loss.detach())
