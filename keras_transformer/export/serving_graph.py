"""Writes the functions of a task or of a model as a SavedModel that a stock TF Serving can run."""

import errno
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import InputError
from keras_transformer.tasks.folder import EXTRAS, GRAPH_FILE
from keras_transformer.tasks.task import Signature

WARM_UP_TEXT = "A short sentence to warm up with."
_WRITING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class Endpoint(NamedTuple):
    """One signature."""

    function: Any  # A `tf.function` from named tensors to a dictionary of tensors
    warm_up: Mapping[str, Tensor] | None  # A request that it can answer


class Graph(NamedTuple):
    endpoints: dict[str, Endpoint]
    # TF Serving's loader finds only variables that are tracked as TensorFlow's own, not Keras's.
    variables: Sequence[tf.Variable]
    resources: Sequence[Any]  # Lookup tables, or the modules that own them
    labels: Sequence[str] | None  # In the order of a classifier's scores


def task_graph(model: keras.Model, tokenizer: tf.Module, signatures: dict[str, Signature]) -> Graph:
    """The signature "serving_default" takes `text` alone."""
    endpoints = {name: _with_error_rows(each) for name, each in signatures.items()}
    variables = [variable.value for variable in model.weights]
    return Graph(endpoints, variables, [tokenizer], getattr(model, "labels", None))


def _with_error_rows(signature: Signature) -> Endpoint:
    """TF Serving merges clients' requests, so a bad row gets an `error`, and fails nothing."""

    def serve(text: Tensor, *others: Tensor) -> dict[str, Tensor]:
        vectors = (text, *others)
        is_utf8 = tf.ones_like(text, tf.bool)
        for texts in (each for each in vectors if each.dtype == tf.string):
            is_utf8 &= tf.equal(tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8"), texts)
        outputs = signature.function(
            *(_blanked(each, is_utf8) if each.dtype == tf.string else each for each in vectors)
        )
        error = tf.where(is_utf8, outputs.pop("error", ""), "The text is not valid UTF-8.")
        is_sound = tf.equal(error, "")
        return {name: _blanked(each, is_sound) for name, each in outputs.items()} | {"error": error}

    specs = [tf.TensorSpec([None], dtype, name) for name, dtype in signature.inputs.items()]
    request = {}
    for name, dtype in signature.inputs.items():
        usual = WARM_UP_TEXT if dtype == "string" else 1
        request[name] = tf.constant([signature.warm_up.get(name, usual)], dtype)
    return Endpoint(tf.function(serve, input_signature=specs, autograph=False), request)


def _blanked(rows: Tensor, is_kept: Tensor) -> Tensor:
    """With zeros, or empty strings, in the rows that are not kept."""
    is_kept = tf.reshape(is_kept, [-1] + [1] * (len(rows.shape) - 1))
    return tf.where(is_kept, rows, tf.zeros([], rows.dtype))


def write_saved_model(graph: Graph, origin: dict[str, Any] | None, folder: Path) -> None:
    root = tf.Module()
    root.weights, root.resources = list(graph.variables), list(graph.resources)
    functions = {name: each.function for name, each in graph.endpoints.items()}
    root.serve = functions["serving_default"]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    extras = folder / EXTRAS
    try:
        tf.saved_model.save(root, str(folder), functions, options)
        extras.mkdir()
        with tf.io.TFRecordWriter(str(extras / "tf_serving_warmup_requests")) as writer:
            for name, endpoint in graph.endpoints.items():
                if endpoint.warm_up is not None:
                    writer.write(_prediction_log(name, endpoint.warm_up))
    except tf.errors.OpError as error:  # TensorFlow quotes the system's words, among its own.
        if codes := [code for code in _WRITING_ERRORS if os.strerror(code) in error.message]:
            raise OSError(codes[0], os.strerror(codes[0])) from None
        raise
    _check_is_servable(folder)
    if graph.labels:
        (extras / "labels.json").write_text(json.dumps(list(graph.labels)) + "\n")
    if origin:
        (extras / "origin.json").write_text(json.dumps(origin) + "\n")


def _check_is_servable(folder: Path) -> None:
    """A stock TF Serving has neither XLA nor Python, and would fail only once it is asked."""
    (graph,) = SavedModel.FromString((folder / GRAPH_FILE).read_bytes()).meta_graphs
    for node in (node for each in graph.graph_def.library.function for node in each.node_def):
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            called = node.attr["f"].func.name.removeprefix("__inference_").rpartition("_")[0]
            lack, cause = "XLA", f"calls `{called}` with jit_compile=True"
        elif node.op.startswith("Xla"):
            lack, cause = "XLA", f"uses the op {node.op}"
        elif "PyFunc" in node.op:
            lack, cause = "Python", "calls a tf.py_function or a tf.numpy_function"
        else:
            continue
        place = node.name.rpartition("/")[0] or "The model"
        raise InputError(f"{place} {cause}, and TF Serving has no {lack}. Export it without that.")


def _prediction_log(signature: str, inputs: Mapping[str, Tensor]) -> bytes:
    """A `tensorflow.serving.PredictionLog`. Four nested fields do not justify gRPC stubs."""

    def field(number: int, content: bytes) -> bytes:
        header, size = [number << 3 | 2], len(content)
        while size >= 128:  # Seven bits to a byte, the lowest first
            header, size = [*header, size & 127 | 128], size >> 7
        return bytes([*header, size]) + content

    request = field(1, field(3, signature.encode()))  # model_spec.signature_name
    for name, value in inputs.items():
        tensor = tf.make_tensor_proto(value.numpy(), value.dtype).SerializeToString()
        request += field(2, field(1, name.encode()) + field(2, tensor))
    return field(6, field(1, request))  # predict_log.request
