"""The Triton back end's own glue on the pretend GPU, with its kernels in the interpreter."""

import pytest
from torch.overrides import _pop_mode_temporarily

from sasrec_fast import Recommender
from sasrec_fast.data import Shape, generate
from sasrec_fast.ops.triton.backend import TritonBackend

from .pretend_gpu import MixedDevicesError, is_on_gpu, pretend_gpu, tensors_among


@pytest.fixture
def launches(monkeypatch):
    """Every launch's kernel, once it has been found to get the GPU's tensors alone."""
    if not pytest.importorskip("triton").knobs.runtime.interpret:
        pytest.skip("needs TRITON_INTERPRET=1")
    from triton.runtime.interpreter import GridExecutor

    launch, names = GridExecutor.__call__, []

    def checked(executor, *args, **kwargs):
        names.append(executor.fn.__name__)
        if not all(map(is_on_gpu, tensors_among(*args, *kwargs.values()))):
            raise MixedDevicesError(f"{names[-1]} was given a tensor of the CPU")
        with _pop_mode_temporarily():
            launch(executor, *args, **kwargs)

    monkeypatch.setattr(GridExecutor, "__call__", checked)
    monkeypatch.setattr(TritonBackend, "refusal", lambda *_: None)
    monkeypatch.setattr("sasrec_fast.ops.triton.step.capture", lambda launches, device: launches)
    monkeypatch.setattr("sasrec_fast.training.mixing.Mixing.baselines", lambda *_: {})
    with pretend_gpu(TritonBackend()):
        yield names


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"preset": "paper-dense"},
        {"preset": "best-dense", "ffn_dim": 8, "negatives": 4, "lazy_adam": True, "precision": "auto"},
        {"preset": "best-sparse", "sampling": "in-batch", "negatives": 4, "positions": "sinusoidal"},
        {"preset": "best-sparse", "loss": "softmax", "padding": "zeroed", "tied_output": False},
    ],
)
def test_no_kernel_is_given_a_tensor_of_the_cpu(launches, changes, tmp_path):
    sizes = {"dim": 8, "blocks": 1, "max_len": 4, "batch_size": 4, "epochs": 1}
    log = generate(Shape(3, 8, 16, shortest=5, longest=6))
    model = Recommender(**sizes | changes, device="cuda").fit(log, out=tmp_path / "model")
    assert len(model.recommend(log.items.tolist()[:2], 3, allow=log.items.tolist())) == 3
    assert model.report["backend"] == "triton" and len(set(launches)) > 10
