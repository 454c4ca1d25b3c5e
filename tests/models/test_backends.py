import sys

import numpy as np
import pytest
from helpers import ROOT, assert_close, needs_tensorflow, run, run_program
from programs.backend_results import results

PORTABLE = [
    "layers/test_options.py",
    "layers/test_masks.py",
    "layers/test_fused_attention.py",
    "layers/test_attention_methods.py",
    "decoding/test_logits.py",
    "models/test_descendants.py",
    "models/test_keras_features.py",
]


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_layers_model_loss_and_search_agree_with_tensorflow(backend, tmp_path):
    environment = {"KERAS_BACKEND": backend, "PYTHONPATH": str(ROOT / "tests")}
    run_program("backend_results.py", tmp_path / "results.npz", environment=environment)
    assert_close(dict(np.load(tmp_path / "results.npz")), results(), 5e-5)


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_tests_of_layers_models_and_search_pass_on(backend):
    """One process runs them all, so that they share its imports and the ops that JAX compiles.

    JAX compiles each op for each shape, so the full products of options are left to the others.
    """
    command = [sys.executable, "-m", "pytest", "-q", *(ROOT / "tests" / file for file in PORTABLE)]
    command += ["--each-value"] * (backend == "jax")
    result = run(command, environment={"KERAS_BACKEND": backend}, timeout=3600)
    assert " passed" in result.stdout
