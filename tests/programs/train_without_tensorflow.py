"""Trains with the `TrainingConfig` arguments of a JSON string, as if TensorFlow were absent."""

import json
import sys

sys.modules["tensorflow"] = None

import keras_transformer as kt  # noqa: E402

kt.train(kt.TrainingConfig(**json.loads(sys.argv[1])))
