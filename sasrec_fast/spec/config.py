"""What a SASRec is, what it is trained to do, and how its weights are updated. Imports no torch."""

import math
from dataclasses import KW_ONLY, dataclass

from ..errors import InputError, check_choice
from .values import LARGEST_SIZE, check_between, check_real, check_types, checked

WIRINGS = ("paper", "pre", "post")
ACTIVATIONS = ("relu", "gelu")
POSITIONS = ("learned", "sinusoidal", "rotary", "none")
POSITION_ORDERS = ("end", "start", "reversed")
PADDINGS = ("masked", "zeroed", "constant")
SCORES = ("dot", "cosine")
DROPOUT_SITES = "epahf"
LOSSES = ("bce", "gbce", "bpr", "sampled-softmax", "softmax")
SAMPLINGS = ("uniform", "popularity", "in-batch")
SHARINGS = ("position", "sequence", "batch")
BACKENDS = ("auto", "torch", "cpu", "triton")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
WHOLE_SPAN = LARGEST_SIZE  # an attention span that no sequence outgrows


@dataclass(frozen=True)
class Architecture:
    """Every SASRec variant is a value of these fields, which `SASRecConfig` and `Settings` both inherit.

    With `f` the attention or the feed-forward layer, `wiring` is `pre`: x + f(LN(x)); `post`: LN(x + f(x));
    or `paper`: n + f(n) with n = LN(x), where keys and values still come from x.

    Item `t` of a history of `m` takes position max_len - m + t (`end`), t (`start`) or m - 1 - t
    (`reversed`). `rotary` positions have no table: they turn the queries and keys of every block.

    Padding is hidden from attention (`masked`) or attended, with its state set to zero around every block
    (`zeroed`) or starting from row 0 of both tables (`constant`, which gives the position table that row).

    With an `attention_span` of W, each event attends only to itself and the W - 1 before it.

    `dropout_sites` are letters: e embedding, p attention probabilities, a attention output, h feed-forward
    hidden layer, f feed-forward output.
    """

    dim: int = 50
    heads: int = 1
    blocks: int = 2
    max_len: int = 200
    dropout: float = 0.2
    _: KW_ONLY
    wiring: str = "paper"
    output_projection: bool = True
    ffn_dim: int | None = None
    activation: str = "relu"
    scale_embedding: bool = True
    positions: str = "learned"
    position_order: str = "end"
    embedding_norm: bool = False
    final_norm: bool = True
    eps: float = 1e-8
    final_eps: float | None = None
    dropout_sites: str = "ephf"
    tied_output: bool = True
    residuals: bool = True
    padding: str = "masked"
    scores: str = "dot"
    attention_span: int | None = None

    def __post_init__(self) -> None:
        check_types(self)
        check_between(self, "dim", "heads", "max_len", "ffn_dim", "attention_span", least=1)
        check_between(self, "blocks")
        if self.dim % self.heads:
            raise InputError(f"dim {self.dim} cannot be split among {self.heads} heads: pick a multiple")
        check_real(self, "dropout", below=1)
        check_real(self, "eps", "final_eps", positive=True)
        check_choice("wiring", self.wiring, WIRINGS)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("kind of positions", self.positions, POSITIONS)
        check_choice("position order", self.position_order, POSITION_ORDERS)
        check_choice("padding", self.padding, PADDINGS)
        if self.attention_span and self.padding != "masked":
            # Attended pads are packed as one token, so a span could not take in only some of them.
            raise InputError(f"attention_span needs padding to be masked, not {self.padding}")
        check_choice("kind of scores", self.scores, SCORES)
        for site in self.dropout_sites:
            check_choice("dropout site", site, DROPOUT_SITES)

    @property
    def hidden_dim(self) -> int:
        return self.dim if self.ffn_dim is None else self.ffn_dim

    @property
    def span(self) -> int:
        return self.attention_span or WHOLE_SPAN

    @property
    def embedding_scale(self) -> float:
        return math.sqrt(self.dim) if self.scale_embedding else 1.0

    @property
    def last_eps(self) -> float:
        return self.eps if self.final_eps is None else self.final_eps

    @property
    def first_position(self) -> int:
        """The first row of the position table that real items use."""
        return int(self.padding == "constant")

    def dropout_at(self, site: str) -> float:
        return self.dropout if site in self.dropout_sites else 0.0


@dataclass(frozen=True)
class _Inputs:
    items: int
    _: KW_ONLY
    columns: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class SASRecConfig(Architecture, _Inputs):
    """An `Architecture` and the sizes of its inputs. Items are numbered 1..items; 0 is padding.

    `columns` are what else the model reads of each event, as pairs of a name and a number of rows. Each has a
    table, whose rows are added to the items'. Row 0 is for an event whose value is not known.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        check_between(self, "items", least=1)
        columns = {name: checked(name, rows, int) for name, rows in dict(self.columns).items()}
        if "positions" in columns or min(columns.values(), default=1) < 1:
            raise InputError(f"each column needs a row or more, and none may be called positions: {columns}")
        object.__setattr__(self, "columns", tuple(columns.items()))

    def column_rows(self) -> dict[str, int]:
        """How many values each of a packed batch's columns may take."""
        return {"positions": self.max_len + self.first_position, **dict(self.columns)}

    def learns(self, column: str) -> bool:
        """Whether training changes that column's table."""
        return column != "positions" or self.positions == "learned"


@dataclass(frozen=True)
class Objective:
    """The loss at one position, with `s` the target's score and `n` the negatives', all over `temperature`.

    - `bce`: softplus(-s) + sum softplus(n); `gbce` weighs the first term by `beta`
    - `bpr`: sum softplus(n - s) / negatives
    - `sampled-softmax`: cross-entropy of s among n, each less the log of its chance of being drawn
    - `softmax`: cross-entropy of s among the whole catalogue; nothing is drawn

    A negative that is the target never counts. With `exclude_seen`, neither does any item of the user's
    training history.
    """

    loss: str = "bce"
    negatives: int = 1
    _: KW_ONLY
    sampling: str = "uniform"
    sharing: str = "position"
    exclude_seen: bool = True
    temperature: float = 1.0
    calibration: float = 0.75

    def __post_init__(self) -> None:
        check_types(self)
        check_choice("loss", self.loss, LOSSES)
        check_choice("sampling of negatives", self.sampling, SAMPLINGS)
        check_choice("sharing of negatives", self.sharing, SHARINGS)
        check_between(self, "negatives", least=1)
        check_real(self, "temperature", positive=True)
        check_between(self, "calibration", most=1)

    def negative_rows(self, tokens: int, sequences: int) -> int:
        """How many lists of negatives a batch has."""
        return {"position": tokens, "sequence": sequences, "batch": 1}[self.sharing]

    def beta(self, items: int) -> float:
        """The weight of the positive term: gBCE's power (Petrov and Macdonald, 2023), otherwise 1."""
        if self.loss != "gbce":
            return 1.0
        sampled_share = min(1.0, self.negatives / max(1, items - 1))
        return 1 - self.calibration * (1 - sampled_share)


@dataclass(frozen=True, kw_only=True)
class AdamSettings:
    """Adam with decoupled weight decay on matrices and tables. `clip` bounds the gradient's norm; 0 is off.

    With `lazy`, a row of an item table is left alone while its gradient is zero. With its next gradient it
    first makes up for the steps that it missed, at the rate and bias corrections of the step that does so.

    With `muon` above 0, the blocks' matrices take Muon's move, not Adam's, at that multiple of the rate.
    """

    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float = 0.0
    lazy: bool = False
    muon: float = 0.0

    def __post_init__(self) -> None:
        check_types(self)
        check_real(self, "beta1", "beta2", below=1)
        check_real(self, "eps", positive=True)
        check_real(self, "weight_decay", "clip", "muon")


# What a back end may be asked to implement.
Spec = SASRecConfig | Objective | AdamSettings
