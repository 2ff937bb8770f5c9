"""Everything that decides a run, as one flat value that goes to and from JSON. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..errors import InputError, check_choice
from .columns import ASIDE, GAP, GAP_EDGES, TYPE
from .config import BACKENDS, PRECISIONS, AdamSettings, Architecture, Objective, SASRecConfig
from .values import check_between, check_real, checked

SASREC_MODELS = ("sasrec", "reference")
COUNTING_MODELS = ("popularity", "recent-popularity", "own-history", "transitions")
MODELS = (*SASREC_MODELS, "gru4rec", "gru", "caser", *COUNTING_MODELS)
FEATURES = SIGNALS = ("auto", "none")
INITS = ("xavier", "transitions")
SCHEDULES = ("constant", "linear", "cosine")
PROTOCOLS = ("full", "sampled")
TEST_SAMPLINGS = ("uniform", "popularity")

NETWORK_SETTINGS = tuple(f.name for f in fields(Architecture))
# Where a run happens, rather than what it computes. A stored model does not pass these on.
MACHINE_SETTINGS = ("backend", "device", "precision")
# The fields of Objective and AdamSettings whose own names would be unclear here.
_RENAMED = {"exclude_seen": "unseen_negatives", "eps": "adam_eps", "lazy": "lazy_adam"}


@dataclass(frozen=True, kw_only=True)
class Settings(Architecture):
    """Validated when made. `training.presets.resolve` fills one from a preset, the log and overrides."""

    model: str = "sasrec"
    preset: str = "paper-dense"  # only a record of where the values came from
    block: str = ""  # the user's own, in place of SASRec's: see `Code`
    own_loss: str = ""  # likewise, in place of the formula of `loss`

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
    muon: float = AdamSettings.muon

    batch_size: int = 128
    epochs: int = 200
    time_limit: float = 0.0  # seconds for all training and validation; 0 is none
    init: str = "xavier"  # `transitions` starts item rows from a factorisation of their counts
    windows: bool = False  # train on all of a long history, not only on its last `max_len` events
    user_events: int = 0  # train on at most this many of a user's newest events; 0 is all
    average: int = 0  # keep a running mean of the weights over about this many epochs; 0 is off
    seed: int = 0

    signals: str = "none"  # `auto` adds transitions, the user's own items and recent popularity to scores
    features: str = "auto"  # `auto` learns from whatever describes the items: text or vectors
    text_model: str = ""  # a sentence-transformers model, to read that text in place of hashed words
    event_types: tuple[str, ...] = ()  # those that the network tells apart in its input
    aim: str = ""  # the one among them whose events it foretells; by default all
    times: bool = False  # whether the gap since the previous event enters the input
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
    # These two may be `auto` until `training.hardware.settled` has seen them.
    device: str = "cpu"
    precision: str = "fp32"

    # Settings that only one model has, such as Caser's filters. They are flat in `to_dict`.
    own: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model", self.model, MODELS)
        check_choice("signals", self.signals, SIGNALS)
        if not isinstance(self.event_types, list | tuple):
            raise InputError(f"event_types must be a list, not {self.event_types!r}")
        object.__setattr__(
            self, "event_types", tuple(checked("an event type", name, str) for name in self.event_types)
        )
        if self.aim:
            check_choice("event type", self.aim, self.event_types)
        if self.columns() and self.model != "sasrec":
            raise InputError(f"a {self.model} model reads neither times nor event types")
        check_choice("features", self.features, FEATURES)
        check_choice("init", self.init, INITS)
        check_choice("schedule", self.schedule, SCHEDULES)
        check_choice("protocol", self.select, PROTOCOLS)
        check_choice("back end", self.backend, BACKENDS)
        check_choice("precision", self.precision, ("auto", *PRECISIONS))
        check_between(self, "batch_size", "epochs", least=1)
        check_between(self, "average", "user_events", "eval_every", "patience")
        check_between(self, "validation_users", "test_users")
        check_between(self, "seed", most=2**63 - 1)
        check_between(self, "warmup", "refit_share", most=1)
        check_real(self, "lr", "lr_factor", positive=True)
        check_real(self, "time_limit")
        self.adam()
        if (self.block or self.own_loss) and self.model != "sasrec":
            raise InputError(f"only a sasrec model takes a block or a loss of your own, not {self.model}")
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
        values = {name: getattr(self, name) for name in SETTING_TYPES}
        return values | {"event_types": list(self.event_types)} | dict(self.own)

    def changed(self, **changes: Any) -> "Settings":
        return Settings.from_dict(self.to_dict() | changes, self.own)

    def config(self, items: int) -> SASRecConfig:
        network = {name: getattr(self, name) for name in NETWORK_SETTINGS}
        return SASRecConfig(items, columns=self.columns(), **network)

    def columns(self) -> tuple[tuple[str, int], ...]:
        rows = {TYPE: 1 + len(self.event_types), GAP: 2 + len(GAP_EDGES), ASIDE: 2}
        wanted = self.event_types, self.times, self.aim
        return tuple(column for column, on in zip(rows.items(), wanted, strict=True) if on)

    def objective(self) -> Objective:
        return Objective(**self._values_for(Objective))

    def adam(self) -> AdamSettings:
        return AdamSettings(**self._values_for(AdamSettings))

    def _values_for(self, kind: Any) -> dict[str, Any]:
        return {f.name: getattr(self, _RENAMED.get(f.name, f.name)) for f in fields(kind)}


SETTING_TYPES: dict[str, Any] = {f.name: f.type for f in fields(Settings) if f.name != "own"}
