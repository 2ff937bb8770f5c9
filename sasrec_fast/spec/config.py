"""What a SASRec is, what it is trained to do, and how its weights are updated. Imports no torch."""

import math
import numbers
from dataclasses import KW_ONLY, dataclass, fields

from ..errors import InputError, check_choice

WIRINGS = ("paper", "pre", "post")
ACTIVATIONS = ("relu", "gelu")
POSITIONS = ("learned", "sinusoidal", "none")
POSITION_ORDERS = ("end", "start", "reversed")
PADDINGS = ("masked", "zeroed", "constant")
SCORES = ("dot", "cosine")
DROPOUT_SITES = "epahf"
LOSSES = ("bce", "gbce", "bpr", "sampled-softmax", "softmax")
SAMPLINGS = ("uniform", "popularity", "in-batch")
SHARINGS = ("position", "sequence", "batch")
BACKENDS = ("auto", "torch", "cpu", "triton")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16")

# Rows of both item tables share one 32-bit index space.
LARGEST_SIZE = 2**30 - 1


@dataclass(frozen=True)
class SASRecConfig:
    """Every SASRec variant is a value of this class. Items are numbered 1..items; 0 is padding.

    With `f` the attention or the feed-forward layer, `wiring` is `pre`: x + f(LN(x)); `post`: LN(x + f(x));
    or `paper`: n + f(n) with n = LN(x), where keys and values still come from x.

    Item `t` of a history of `m` takes position max_len - m + t (`end`), t (`start`) or m - 1 - t
    (`reversed`).

    Padding is hidden from attention (`masked`) or attended, with its state set to zero around every block
    (`zeroed`) or starting from row 0 of both tables (`constant`, which gives the position table that row).

    `dropout_sites` are letters: e embedding, p attention probabilities, a attention output, h feed-forward
    hidden layer, f feed-forward output.
    """

    items: int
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

    def __post_init__(self) -> None:
        _check_switches(self)
        for name in ("items", "dim", "heads", "max_len", *(["ffn_dim"] if self.ffn_dim is not None else [])):
            _check_count(self, name, least=1)
        _check_count(self, "blocks", least=0)
        if self.dim % self.heads:
            raise InputError(f"dim {self.dim} cannot be split among {self.heads} heads: pick a multiple")
        _check_real(self, "dropout", below=1)
        for name in ("eps", *(["final_eps"] if self.final_eps is not None else [])):
            _check_real(self, name, positive=True)
        check_choice("wiring", self.wiring, WIRINGS)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("kind of positions", self.positions, POSITIONS)
        check_choice("position order", self.position_order, POSITION_ORDERS)
        check_choice("padding", self.padding, PADDINGS)
        check_choice("kind of scores", self.scores, SCORES)
        for site in self.dropout_sites:
            check_choice("dropout site", site, DROPOUT_SITES)

    @property
    def hidden_dim(self) -> int:
        return self.dim if self.ffn_dim is None else self.ffn_dim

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
        _check_switches(self)
        check_choice("loss", self.loss, LOSSES)
        check_choice("sampling of negatives", self.sampling, SAMPLINGS)
        check_choice("sharing of negatives", self.sharing, SHARINGS)
        _check_count(self, "negatives", least=1)
        _check_real(self, "temperature", positive=True)
        _check_real(self, "calibration")
        if self.calibration > 1:
            raise InputError(f"calibration must be between 0 and 1, not {self.calibration}")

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
    """

    beta1: float = 0.9
    beta2: float = 0.98
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip: float = 0.0
    lazy: bool = False

    def __post_init__(self) -> None:
        _check_switches(self)
        _check_real(self, "beta1", below=1)
        _check_real(self, "beta2", below=1)
        _check_real(self, "eps", positive=True)
        _check_real(self, "weight_decay")
        _check_real(self, "clip")


Settings = SASRecConfig | Objective | AdamSettings


def _check_switches(settings: Settings) -> None:
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.type in (bool, str) and not isinstance(value, field.type):
            kind = "true or false" if field.type is bool else "text"
            raise InputError(f"{field.name} must be {kind}, not {value!r}")


def _check_count(settings: Settings, name: str, least: int) -> None:
    value = getattr(settings, name)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InputError(f"{name} must be a whole number, not {value!r}")
    if not least <= int(value) <= LARGEST_SIZE:
        raise InputError(f"{name} must be between {least} and {LARGEST_SIZE:,}, not {value}")
    object.__setattr__(settings, name, int(value))  # numpy's integers do not go into JSON


def _check_real(settings: Settings, name: str, *, positive: bool = False, below: float = math.inf) -> None:
    value = getattr(settings, name)
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below or (positive and value == 0):
        limits = ("above 0" if positive else "at least 0") + (f" and below {below}" * (below < math.inf))
        raise InputError(f"{name} must be a number {limits}, not {value!r}")
    object.__setattr__(settings, name, float(value))
