"""The demo's made-up shop: what a customer buys follows from their last purchase and from their interests."""

import numpy as np

from .histories import Histories
from .ids import Ids
from .log import Log, Report

# Each department is a few trails, along which one purchase tends to lead to the next.
_DEPARTMENTS = (
    (
        "laptop mouse printer printer-paper ink-cartridge stapler",
        "monitor hdmi-cable keyboard wrist-rest webcam headset",
        "desk office-chair desk-lamp notebook pens whiteboard",
    ),
    (
        "tent sleeping-bag sleeping-mat camp-stove gas-canister cook-pot",
        "hiking-boots wool-socks backpack water-bottle trail-map compass",
        "rain-jacket fleece headlamp batteries pocket-knife first-aid-kit",
    ),
    (
        "espresso-machine coffee-grinder coffee-beans milk-jug espresso-cups descaler",
        "stand-mixer mixing-bowl flour yeast loaf-tin bread-knife",
        "frying-pan spatula chef-knife chopping-board olive-oil cookbook",
    ),
    (
        "camera memory-card zoom-lens lens-filter tripod camera-bag",
        "phone phone-case screen-protector charger power-bank earbuds",
        "drone propellers action-camera helmet-mount card-reader hard-drive",
    ),
    (
        "bicycle helmet bike-lock bike-lights tyre-pump inner-tube",
        "running-shoes running-shorts sports-watch energy-gels foam-roller ice-pack",
        "yoga-mat yoga-block resistance-bands dumbbells protein-powder shaker",
    ),
    (
        "seed-tray tomato-seeds compost plant-pots watering-can plant-food",
        "lawn-mower grass-seed rake garden-hose sprinkler wheelbarrow",
        "barbecue charcoal firelighters grill-tongs garden-table parasol",
    ),
    (
        "cot cot-mattress baby-blanket night-light baby-monitor picture-book",
        "pushchair car-seat changing-bag nappies baby-wipes baby-lotion",
        "high-chair bibs baby-spoons sippy-cup building-blocks teddy-bear",
    ),
    (
        "guitar guitar-strings tuner capo amplifier songbook",
        "turntable speakers speaker-wire vinyl-record record-brush record-crate",
        "games-console controller racing-game television soundbar bean-bag",
    ),
)
_STEPS = (0.5, 0.15)  # the odds of moving one or two places along the trail
_STRAY = 0.1  # of other purchases, which come from outside the customer's two departments
_LONGEST = 20


def shop_log(users: int = 4000, seed: int = 0) -> Log:
    """A generated shop log. Nobody buys an item twice."""
    random = np.random.default_rng(seed)
    names = [name for department in _DEPARTMENTS for trail in department for name in trail.split()]
    trail_size, department_size = len(_DEPARTMENTS[0][0].split()), len(names) // len(_DEPARTMENTS)
    index, everyone = np.arange(len(names)), np.arange(users)

    favourites = random.random((users, len(_DEPARTMENTS))).argsort(axis=1)[:, :2]
    liked = (index // department_size == favourites[:, :, None]).any(axis=1)
    appeal = np.where(liked, (1 - _STRAY) / 2, _STRAY / (len(_DEPARTMENTS) - 2)) / (1 + index % trail_size)
    appeal /= appeal.sum(axis=1, keepdims=True)
    leads_to = np.zeros((len(names), len(names)))
    for step, odds in enumerate(_STEPS, 1):
        within = index[index % trail_size + step < trail_size]
        leads_to[within, within + step] = odds

    bought = np.zeros((users, _LONGEST), np.int64)
    wanted = np.ones((users, len(names)), bool)
    for place in range(_LONGEST):
        weights = appeal * (1 - sum(_STEPS)) + (leads_to[bought[:, place - 1]] if place else 0)
        bought[:, place] = (weights * wanted / random.exponential(size=weights.shape)).argmax(axis=1)
        wanted[everyone, bought[:, place]] = False

    items = Ids(sorted(names, key=lambda name: (len(name), name)))
    whole = Histories(items.rows(names)[bought].ravel(), np.arange(users + 1) * _LONGEST)
    histories = whole.head(random.integers(5, _LONGEST + 1, users))
    report = Report("generated shop log", "made-up events", generated=True)
    return Log(histories, Ids.numbered(users, "customer-", first=0), items, report=report)
