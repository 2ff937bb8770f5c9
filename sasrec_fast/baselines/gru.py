"""GRU4Rec's network, and the quick way to train it: on whole sequences, as SASRec is trained."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..data import Histories
from ..model.learner import as_ragged
from ..spec.packed import Ragged, spread
from ..spec.settings import Settings
from .batching import cheap_dropout, last_states, rows_of
from .stock import ADAM_SETTINGS, LOSS_SETTINGS, Baseline, WindowBaseline


class GruNetwork(nn.Module):
    """One GRU layer. An item's row is its embedding, for input and output alike, and then its bias."""

    def __init__(self, items: int, dim: int) -> None:
        super().__init__()
        self.items = nn.Parameter(F.pad(nn.init.xavier_uniform_(torch.empty(items + 1, dim)), (0, 1)))
        self.gru = nn.GRU(dim, dim)
        for parameter in self.gru.parameters():
            for gate in parameter.detach().chunk(3):
                nn.init.xavier_uniform_(gate) if gate.ndim > 1 else gate.zero_()

    def forward(self, inputs: Ragged, dropout: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """As `WindowBaseline.states`. Events go by time step, longest sequence first, with no padding."""
        lengths, order = inputs.lengths.sort(descending=True)
        running = torch.bincount(lengths).flip(0).cumsum(0).flip(0)[1:]
        times, slots = spread(running)
        rows = order[slots]
        events = inputs.starts[rows] + times
        x = cheap_dropout(rows_of(self.items, inputs.values[events].long())[:, :-1], dropout)
        if x.device.type == "cpu":
            return self._unrolled(x, running.tolist()), rows, events
        return self.gru(PackedSequence(x, running.cpu()))[0].data, rows, events

    def _unrolled(self, x: Tensor, running: list[int]) -> Tensor:
        """What nn.GRU gives. On a CPU its backward fills a gradient of the whole input at every time step."""
        from_input, from_state, input_bias, state_bias = self.gru.parameters()
        gates = 2 * x.shape[1]
        gate_inputs = F.linear(x, from_input[:gates], input_bias[:gates] + state_bias[:gates])
        new_inputs = F.linear(x, from_input[gates:], input_bias[gates:])
        (to_gates, to_new), new_bias = from_state.T.split(gates, 1), state_bias[gates:]
        state, states = new_inputs.new_zeros(running[0], x.shape[1]), []
        for gate, new in zip(gate_inputs.split(running), new_inputs.split(running), strict=True):
            state = state if len(state) == len(gate) else state[: len(gate)]
            reset, update = torch.addmm(gate, state, to_gates).sigmoid_().chunk(2, 1)
            state = (
                torch.addcmul(new, reset, torch.addmm(new_bias, state, to_new)).tanh_().lerp(state, update)
            )
            states.append(state)
        return torch.cat(states)


class GruBaseline(Baseline):
    """How both ways of training the GRU score."""

    network: GruNetwork

    def __init__(self, settings: Settings, items: int, users: int) -> None:
        super().__init__(settings, items, users)
        self.network = GruNetwork(items, settings.dim).to(self.device)

    def encode(self, histories: Histories, users: np.ndarray) -> Tensor:
        states = last_states(self.network, as_ragged(histories).to(self.device), self.settings)
        return F.pad(states, (0, 1), value=1)

    def output_table(self) -> Tensor:
        return self.network.items

    def item_vectors(self) -> Tensor:
        return self.output_table().detach()


class GruLearner(GruBaseline, WindowBaseline):
    defaults: ClassVar[Mapping[str, Any]] = {"lr": 5e-3}
    reads = ("dim", "max_len", "dropout", *LOSS_SETTINGS, *ADAM_SETTINGS, "windows")

    def states(self, inputs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
        hidden, rows, events = self.network(inputs, self.settings.dropout)
        return F.pad(hidden, (0, 1), value=1), rows, events
