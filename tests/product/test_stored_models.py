"""Keras files and weight lists of format 1 open unchanged. Never regenerate them to pass a test."""

import keras
import numpy as np
import pytest
from helpers import ROOT, assert_close
from stored_models import BUILDERS, outputs_of

FOLDER = ROOT / "tests/fixtures/models-v1"


@pytest.mark.filterwarnings("error::UserWarning")  # Keras warns of what it could not load.
@pytest.mark.parametrize("name", BUILDERS)
def test_each_form_gives_the_stored_outputs(name):
    stored = dict(np.load(FOLDER / f"{name}.npz"))
    shapes = stored.pop("variables").tolist()
    weights = [stored.pop(f"weights/{n}") for n in range(sum("/" in key for key in stored))]
    loaded, from_h5 = keras.saving.load_model(FOLDER / f"{name}.keras"), BUILDERS[name]()
    from_h5.load_weights(FOLDER / f"{name}.weights.h5")
    for model in (loaded, from_h5):
        assert_close(model.get_weights(), weights, 0)
        assert [str(tuple(variable.shape)) for variable in model.variables] == shapes
    assert_close(outputs_of(loaded), stored)
    from_list = BUILDERS[name]()
    from_list.set_weights(weights)
    assert_close(outputs_of(from_list), stored)


def test_a_compiled_model_keeps_its_optimizer_and_loss():
    model = keras.saving.load_model(FOLDER / "compiled.keras")
    assert int(keras.ops.convert_to_numpy(model.optimizer.iterations)) == 1
    loss = {"label_smoothing": 0.2, "consistency_weight": 0.5, "accumulation_steps": 2}
    assert loss.items() <= model.get_compile_config().items()
