"""Runs a SavedModel in a session, as TF Serving does, without keras_transformer.

Standard input is a JSON list of requests, each a list of hex strings.
"""

import json
import sys

sys.modules["keras_transformer"] = None

import numpy as np  # noqa: E402
import tensorflow.compat.v1 as tf  # noqa: E402
import tensorflow_text  # noqa: E402, F401

with tf.Session(graph=tf.Graph()) as session:
    signature = tf.saved_model.load(session, ["serve"], sys.argv[1]).signature_def[
        "serving_default"
    ]
    outputs = {name: tensor.name for name, tensor in signature.outputs.items()}
    answers = []
    for request in json.load(sys.stdin):
        texts = np.array([bytes.fromhex(row) for row in request], object)
        answer = session.run(outputs, {signature.inputs["text"].name: texts})
        answers.append({name: values.tolist() for name, values in answer.items()})
print(json.dumps(answers, default=bytes.decode))
