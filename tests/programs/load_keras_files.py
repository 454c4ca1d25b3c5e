"""Loads each `.keras` file of a folder with nothing but the import, and runs it on `ids.npy`."""

import sys
import warnings
from pathlib import Path

import keras
import numpy as np

import keras_transformer  # noqa: F401

warnings.simplefilter("error", UserWarning)  # Keras turns a failed build into a warning.
folder = Path(sys.argv[1])
ids = np.load(folder / "ids.npy")
outputs = {}
for path in folder.glob("*.keras"):
    model = keras.saving.load_model(path)
    if model.compiled:
        outputs["step"] = int(keras.ops.convert_to_numpy(model.optimizer.iterations))
        outputs["learning_rate"] = model.optimizer.learning_rate
        inputs = {"encoder_token_ids": ids, "decoder_token_ids": ids}
        outputs[path.stem] = model(inputs)
        outputs["next_losses"] = np.array([model.train_on_batch(inputs, ids)[0] for _ in range(2)])
    else:
        outputs[path.stem] = model(ids)
    outputs = {name: np.array(keras.ops.convert_to_numpy(value)) for name, value in outputs.items()}
np.savez(folder / "outputs.npz", **outputs)
