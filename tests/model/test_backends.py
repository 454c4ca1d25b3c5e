import numpy as np
import pytest
from helpers import ROOT, assert_close, needs_tensorflow, run_program
from programs.backend_results import results


@needs_tensorflow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_layers_model_loss_and_search_agree_with_tensorflow(backend, tmp_path):
    environment = {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT / "tests")}
    run_program("backend_results.py", tmp_path / "results.npz", environment=environment)
    assert_close(dict(np.load(tmp_path / "results.npz")), results(), 5e-5)
