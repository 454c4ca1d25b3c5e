"""Stored Keras files and weight lists open unchanged. Never regenerate them to pass a test."""

import keras
import numpy as np
import pytest
from helpers import BACKEND, ROOT, assert_close
from stored_models import (
    BUILDERS,
    NEWER_BUILDERS,
    NEWEST_BUILDERS,
    outputs_of,
    outputs_with_dropout,
)

FIXTURES = ROOT / "tests/fixtures"
MODELS = {f"models-v1/{name}": build for name, build in BUILDERS.items()}
MODELS |= {f"models-v2/{name}": build for name, build in NEWER_BUILDERS.items()}
MODELS |= {f"models-v3/{name}": build for name, build in NEWEST_BUILDERS.items()}
# These take seconds each, so the quick tests keep just one model of their format.
SLOW = {f"models-v1/{name}" for name in BUILDERS if name != "compiled"}
SLOW |= {f"models-v2/{name}" for name in NEWER_BUILDERS if name != "language"}


@pytest.mark.filterwarnings("error::UserWarning")  # Keras warns of what it could not load.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in MODELS]
)
def test_each_form_gives_the_stored_outputs(name):
    stored = dict(np.load(FIXTURES / f"{name}.npz"))
    shapes, with_dropout = stored.pop("variables").tolist(), stored.pop("with_dropout", None)
    weights = [stored.pop(f"weights/{n}") for n in range(sum("/" in key for key in stored))]
    loaded, from_h5 = keras.saving.load_model(FIXTURES / f"{name}.keras"), MODELS[name]()
    from_h5.load_weights(FIXTURES / f"{name}.weights.h5")
    from_list = MODELS[name]()
    from_list.set_weights(weights)
    is_merged = name.endswith("lora")  # Keras stores each kernel with its update added.
    for model in (from_list,) if is_merged else (loaded, from_h5):
        assert_close(model.get_weights(), weights, 0)
        assert [str(tuple(variable.shape)) for variable in model.variables] == shapes
    for model in (loaded, from_h5 if is_merged else from_list):
        assert_close(outputs_of(model), stored)
    if with_dropout is not None and BACKEND == "tensorflow":  # Each backend has its own draws.
        assert_close([outputs_with_dropout(m) for m in (loaded, from_list)], [with_dropout] * 2)


def test_a_compiled_model_keeps_its_optimizer_and_loss():
    model = keras.saving.load_model(FIXTURES / "models-v1/compiled.keras")
    assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 1
    loss = {"label_smoothing": 0.2, "consistency_weight": 0.5, "accumulation_steps": 2}
    assert loss.items() <= model.get_compile_config().items()
