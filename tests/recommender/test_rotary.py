"""A variant that only the torch back end has works from end to end."""

import pytest
import torch

from sasrec_fast import Packed, Recommender, ReferenceSASRec
from sasrec_fast.errors import BackendError

pytestmark = pytest.mark.filterwarnings("ignore:using the slower torch back end")


def test_it_trains_is_stored_and_recommends_as_the_reference(shop, quick, histories, tmp_path):
    fitted = Recommender(**quick | {"positions": "rotary", "epochs": 3}).fit(shop)
    assert fitted.report["backend"] == "torch" and fitted.report["loss"][-1] < fitted.report["loss"][0]
    fitted.save(tmp_path / "model")
    model = Recommender.load(tmp_path / "model")
    reference = ReferenceSASRec(model.network.config).eval()
    reference.load_state_dict(model.network.state_dict())
    history = max(histories.values(), key=len)[-5:]
    rows = Packed.from_histories([model.items.rows(history).tolist()], reference.config).items[None]
    expected = (reference.user_vectors(rows) @ reference.item_vectors().T)[0].detach()
    found = model.recommend(history, 3)
    assert found.items == fitted.recommend(history, 3).items
    torch.testing.assert_close(
        torch.tensor([score for _, score in found]), expected[model.items.rows(found.items)]
    )


def test_kernels_asked_for_by_name_refuse(shop, quick):
    with pytest.raises(BackendError, match="rotary"):
        Recommender(**quick | {"positions": "rotary", "backend": "cpu"}).fit(shop)
