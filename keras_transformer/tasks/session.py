"""A SavedModel of one of our tasks in a session, which is how TF Serving runs it."""

import contextlib
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_transformer.errors import InputError
from keras_transformer.tasks.folder import GRAPH_FILE

_ROWS_AT_ONCE = 256  # This bounds the memory of a request.
_START = "__saved_model_init_op"  # The signature that fills the lookup tables
# A graph is a program. Nearly all ops that reach outside it have state, so only these may.
_HARMLESS_STATE = re.compile(
    r"VarHandleOp|(Read|Assign)VariableOp|DisableCopyOnRead|ResourceGather(Nd)?|RestoreV2"
    r"|HashTableV2|LookupTable\w+|Sentencepiece\w+|Wordpiece\w+|RandomUniform(Int)?"
    r"|StatefulPartitionedCall|While|If|Case|Assert|CheckNumerics|Timestamp"
)
_HARMFUL_WITHOUT_STATE = ("ReadFile", "MatchingFiles", "ImmutableConst", "PyFuncStateless")


class Session:
    """Loads one version, after checking that its graph does nothing but compute."""

    def __init__(self, folder: Path) -> None:
        try:
            import tensorflow_text  # noqa: F401  # It registers the tokenizers' ops.
        except ModuleNotFoundError as error:
            raise InputError(f"A SavedModel needs tensorflow-text: {error}.") from None
        stored, self._folder = read_graph(folder), folder
        self.signatures, saver = stored.signature_def, stored.saver_def
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        weakref.finalize(self, self._session.close)
        with self._failing(), self._session.graph.as_default():
            self._check_only_computes(stored)
            tf.graph_util.import_graph_def(stored.graph_def, name="")
            weights = {saver.filename_tensor_name: str(folder.absolute() / "variables/variables")}
            self._session.run(saver.restore_op_name, weights)
            self._session.run([each.name for each in self.signatures[_START].outputs.values()])

    def run(self, name: str, inputs: Mapping[str, Sequence[Any]]) -> dict[str, np.ndarray]:
        signature, parts = self.signatures[name], []
        fetches = {key: tensor.name for key, tensor in signature.outputs.items()}
        for start in range(0, max(1, *map(len, inputs.values())), _ROWS_AT_ONCE):
            feeds = {
                signature.inputs[key].name: np.array(rows[start : start + _ROWS_AT_ONCE], object)
                for key, rows in inputs.items()
            }
            with self._failing():
                parts.append(self._session.run(fetches, feeds))
        return {key: _decoded(np.concatenate([part[key] for part in parts])) for key in fetches}

    def _check_only_computes(self, stored: Any) -> None:
        """Looks at each op that restoring the weights, or any signature, can reach."""
        functions = {one.signature.name: one.node_def for one in stored.graph_def.library.function}
        by_name = {node.name: node for node in stored.graph_def.node}
        ends = [each.name for one in self.signatures.values() for each in one.outputs.values()]
        names, nodes = [stored.saver_def.restore_op_name, *ends], []
        for name in names:  # Both lists grow while they are read.
            if node := by_name.pop(name.lstrip("^").partition(":")[0], None):
                names += node.input
                nodes.append(node)
        for node in nodes:
            called = [
                one.name for each in node.attr.values() for one in (each.func, *each.list.func)
            ]
            for name in (node.op, *called):
                nodes += functions.pop(name, ())
        for op in {node.op for node in nodes if not _HARMLESS_STATE.fullmatch(node.op)}:
            if op in _HARMFUL_WITHOUT_STATE or self._session.graph.op_def_for_type(op).is_stateful:
                raise InputError(
                    f"{self._folder} uses the op {op:.80}, which no task of ours needs and which "
                    "may reach outside its graph. It is not run."
                )

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (tf.errors.OpError, KeyError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"TensorFlow cannot run {self._folder}: {reason:.300}") from None


def read_graph(folder: Path) -> Any:
    """The `MetaGraphDef` of one version."""
    try:
        (graph,) = SavedModel.FromString((folder / GRAPH_FILE).read_bytes()).meta_graphs
    except (DecodeError, ValueError) as error:
        raise InputError(f"{folder / GRAPH_FILE} is damaged: {error!s:.200}.") from None
    return graph


def _decoded(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    return np.array([text.decode(errors="replace") for text in values.flat], object)
