"""Everything that decides a run, as one flat value that goes to and from JSON. Imports no torch."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from ..errors import InputError, check_choice
from .config import BACKENDS, LARGEST_SIZE, PRECISIONS, AdamSettings, Objective, SASRecConfig

SASREC_MODELS = ("sasrec", "reference")
MODELS = (*SASREC_MODELS, "gru4rec", "gru", "caser", "popularity")
SCHEDULES = ("constant", "linear", "cosine")
PROTOCOLS = ("full", "sampled")

NETWORK_SETTINGS = tuple(f.name for f in fields(SASRecConfig) if f.name != "items")
# Where a run happens, rather than what it computes. A stored model does not pass these on.
MACHINE_SETTINGS = ("backend", "device", "precision")

_KINDS: dict[type, tuple[type, str]] = {
    bool: (bool, "true or false"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "text"),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Validated when made. `training.presets.resolve` fills one from a preset, the log and overrides."""

    model: str = "sasrec"
    preset: str = "paper-dense"  # only a record of where the values came from

    # The network: see SASRecConfig.
    dim: int = SASRecConfig.dim
    heads: int = SASRecConfig.heads
    blocks: int = SASRecConfig.blocks
    max_len: int = SASRecConfig.max_len
    dropout: float = SASRecConfig.dropout
    wiring: str = SASRecConfig.wiring
    output_projection: bool = SASRecConfig.output_projection
    ffn_dim: int | None = SASRecConfig.ffn_dim
    activation: str = SASRecConfig.activation
    scale_embedding: bool = SASRecConfig.scale_embedding
    positions: str = SASRecConfig.positions
    position_order: str = SASRecConfig.position_order
    embedding_norm: bool = SASRecConfig.embedding_norm
    final_norm: bool = SASRecConfig.final_norm
    eps: float = SASRecConfig.eps
    final_eps: float | None = SASRecConfig.final_eps
    dropout_sites: str = SASRecConfig.dropout_sites
    tied_output: bool = SASRecConfig.tied_output
    residuals: bool = SASRecConfig.residuals
    padding: str = SASRecConfig.padding
    scores: str = SASRecConfig.scores

    # The loss: see Objective.
    loss: str = Objective.loss
    negatives: int = Objective.negatives
    sampling: str = Objective.sampling
    sharing: str = Objective.sharing
    unseen_negatives: bool = Objective.exclude_seen
    temperature: float = Objective.temperature
    calibration: float = Objective.calibration

    # The optimizer: see AdamSettings.
    lr: float = 1e-3
    lr_factor: float = 1.0  # multiplies `lr`; a run that continues an old model sets it lower
    schedule: str = "constant"  # after the warm-up; `linear` and `cosine` reach zero at the last epoch's end
    warmup: float = 0.0  # the share of all epochs over which the rate rises from zero
    beta1: float = AdamSettings.beta1
    beta2: float = AdamSettings.beta2
    adam_eps: float = AdamSettings.eps
    weight_decay: float = AdamSettings.weight_decay
    clip: float = AdamSettings.clip
    lazy_adam: bool = AdamSettings.lazy

    batch_size: int = 128
    epochs: int = 200
    windows: bool = False  # train on all of a long history, not only on its last `max_len` events
    user_events: int = 0  # train on at most this many of a user's newest events; 0 is all
    average: int = 0  # keep a running mean of the weights over about this many epochs; 0 is off
    seed: int = 0

    exclude_seen: bool = True  # in evaluation and in recommendations
    select: str = "full"  # the protocol whose validation NDCG@10 chooses the epoch
    eval_every: int = 1  # epochs; 0 never evaluates
    patience: int = 20  # epochs without a gain before stopping; 0 never stops early
    validation_users: int = 0  # the size of a seeded sample; 0 is everyone
    test_users: int = 0
    visits: bool = False  # unless told otherwise, cut the log in time and score whole visits
    refit: bool = False  # once the epoch is chosen and scored, learn from the held-out events too
    refit_share: float = 0.0  # do so by going on for this share of the chosen epochs; 0 starts again instead

    backend: str = "auto"
    device: str = "cpu"
    precision: str = "fp32"

    # Settings that only one model has, such as Caser's filters. They are flat in `to_dict`.
    own: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, kind in SETTING_TYPES.items():
            object.__setattr__(self, name, checked(name, getattr(self, name), kind))
        check_choice("model", self.model, MODELS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("protocol", self.select, PROTOCOLS)
        check_choice("back end", self.backend, BACKENDS)
        check_choice("precision", self.precision, PRECISIONS)
        for name in ("batch_size", "epochs"):
            _check_range(name, getattr(self, name), 1, LARGEST_SIZE)
        for name in ("average", "user_events", "eval_every", "patience", "validation_users", "test_users"):
            _check_range(name, getattr(self, name), 0, LARGEST_SIZE)
        _check_range("seed", self.seed, 0, 2**63 - 1)
        for name in ("warmup", "refit_share"):
            _check_range(name, getattr(self, name), 0, 1)
        for name in ("lr", "lr_factor"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be a number above 0, not {getattr(self, name)}")
        self.config(items=1)
        self.adam()
        if self.model in SASREC_MODELS:
            self.objective()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], own: Mapping[str, Any] | None = None) -> "Settings":
        """`own` has the model's own settings, with their defaults. Any other unknown key is refused."""
        own = dict(own or {})
        for name, value in values.items():
            check_choice("setting", name, [*SETTING_TYPES, *own])
            if name in own:
                own[name] = checked(name, value, type(own[name]))
        return cls(**{name: value for name, value in values.items() if name in SETTING_TYPES}, own=own)

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTING_TYPES} | dict(self.own)

    def changed(self, **changes: Any) -> "Settings":
        return Settings.from_dict(self.to_dict() | changes, self.own)

    def config(self, items: int) -> SASRecConfig:
        return SASRecConfig(items, **{name: getattr(self, name) for name in NETWORK_SETTINGS})

    def objective(self) -> Objective:
        return Objective(
            self.loss,
            self.negatives,
            sampling=self.sampling,
            sharing=self.sharing,
            exclude_seen=self.unseen_negatives,
            temperature=self.temperature,
            calibration=self.calibration,
        )

    def adam(self) -> AdamSettings:
        return AdamSettings(
            beta1=self.beta1,
            beta2=self.beta2,
            eps=self.adam_eps,
            weight_decay=self.weight_decay,
            clip=self.clip,
            lazy=self.lazy_adam,
        )


SETTING_TYPES: dict[str, Any] = {f.name: f.type for f in fields(Settings) if f.name != "own"}


def checked(name: str, value: Any, kind: Any) -> Any:
    """The value as a plain bool, int, float or str, or None where `kind` allows that."""
    plain, *optional = get_args(kind) or (kind,)
    if value is None and optional:
        return None
    accepted, words = _KINDS[plain]
    if not isinstance(value, accepted) or (isinstance(value, bool) and plain is not bool):
        raise InputError(f"{name} must be {words}, not {value!r}")
    return plain(value)


def _check_range(name: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:
        raise InputError(f"{name} must be between {least} and {most:,}, not {value}")
