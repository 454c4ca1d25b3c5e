"""TensorFlow has a GPU kernel for each node of training and decoding. No test here needs a GPU."""

import types

import pytest
from encoder_tasks import save_records, stories
from helpers import ROOT, needs_tensorflow

import keras_transformer as kt
from keras_transformer.backend import compiling
from keras_transformer.data.dataset import as_dataset
from keras_transformer.training import run

tf = pytest.importorskip("tensorflow")
pytestmark = needs_tensorflow

from gpu_kernels import nodes_of, without_kernel  # noqa: E402

FIXTURES = ROOT / "tests/fixtures"
FOLDERS = {
    "translate": "training-v2",
    "classify": "tasks-v2/classify",
    "tag": "tasks-v2/tag",
    "embed": "tasks-v2/embed",
    "generate": "generator-v2",
    "masked": "masked-v2/run",
}
SETTINGS = pytest.mark.parametrize(
    ("use_xla", "dtype"),
    [
        (True, "float32"),  # What a GPU gets by default
        *(
            pytest.param(use_xla, dtype, marks=pytest.mark.slow)
            for use_xla in (False, True)
            for dtype in ("float32", "mixed_bfloat16", "mixed_float16")
            if (use_xla, dtype) != (True, "float32")
        ),
    ],
)


class Traced(Exception):
    """Ends a run at its first step."""


@pytest.fixture
def gpu(monkeypatch):
    """The library takes the paths that it takes on a GPU."""
    gpus = [types.SimpleNamespace(device_type="GPU")]
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda *_: gpus)


def traced(function, *arguments):
    return nodes_of(tf.function(function, autograph=False).get_concrete_function(*arguments))


def check(nodes, use_xla):
    products = [is_compiled for node, is_compiled in nodes if "MatMul" in node.op]
    assert set(products) == {use_xla}  # So the model is in the graph, and is compiled as asked.
    assert without_kernel(nodes) - {"Const(string)"} == set()  # The host holds an Assert's message.


def test_an_op_or_a_dtype_that_only_a_cpu_has_is_found():
    def cpu_only(x):
        return (
            tf.raw_ops.NthElement(input=x, n=0),
            tf.nn.softmax(x),
            tf.math.cumsum(tf.cast(x, "int8")),
        )

    def in_a_loop(x):
        return tf.while_loop(lambda y: y[0] < 1, lambda y: (y + cpu_only(y)[0],), (x,))

    expected = {"NthElement(float32)", "Cumsum(int8, int32)"}
    assert without_kernel(traced(in_a_loop, tf.zeros(3))) == expected
    compiled = tf.function(lambda x: tf.raw_ops.NthElement(input=x + 1, n=0), jit_compile=True)
    assert without_kernel(traced(lambda x: compiled(x), tf.zeros(3))) == {"XLA NthElement(float32)"}


@pytest.mark.matrix
@SETTINGS
@pytest.mark.parametrize("task", FOLDERS)
def test_a_training_step(task, use_xla, dtype, gpu, tmp_path, monkeypatch):
    def trace(model, batches, *_):
        if task == "translate":
            model.objective.set_consistency_weight(1.0)
        model.optimizer.build(model.trainable_variables)
        raise Traced(traced(model.train_step, next(iter(as_dataset(batches, 0, 1)))))

    rows = [(text, entities if task == "tag" else animal) for text, animal, entities in stories()]
    table = save_records(tmp_path / "rows.jsonl", ("text", "label"), rows)
    options = {
        "text" if task in ("generate", "masked") else "table": table,
        "init_from": FIXTURES / FOLDERS[task],
    }
    options |= {"use_xla": use_xla, "precision": dtype, "accumulation_steps": 2, "clip_norm": 1.0}
    options |= {"columns": ("text", "label")} if task in ("translate", "embed") else {}
    monkeypatch.setattr(run, "_fit", trace)
    with pytest.raises(Traced) as found:
        kt.train(kt.TrainingConfig(output=tmp_path / "run", task=task, **options))
    check(found.value.args[0], use_xla)


def translate(translator):
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "target_prefix": "Ein"}
    translator.translate(["A dog.", "Two cats."], num_beams=1, max_new_tokens=2)
    translator.translate(["A dog.", "Two cats."], num_beams=3, max_new_tokens=4, **rules)
    translator.score(["A dog."], ["Ein Hund."])


def generate(generator):
    rules = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "top_k": 5, "top_p": 0.9}
    generator.generate(["a b", "c"], max_new_tokens=2, temperature=0)
    generator.generate(["a b", "c"], max_new_tokens=2, temperature=0.7, **rules)
    generator.generate(["abc abc abc abc ab"], max_new_tokens=6, temperature=0, draft="prompt")
    generator.model.generate([[5, 6]], max_new_tokens=2, temperature=0.7, **rules)


USES = {
    "translate": translate,
    "classify": lambda task: task.classify(["A dog.", "a"]),
    "tag": lambda task: task.tag(["A dog.", "a"]),
    "embed": lambda task: task.embed(["A dog.", "a"]),
    "generate": generate,
}


@pytest.mark.matrix
@SETTINGS
@pytest.mark.parametrize("name", USES)
def test_decoding_and_inference(name, use_xla, dtype, gpu, monkeypatch):
    nodes, seen, programs, compile_program = [], set(), set(), compiling._compiled

    def recording(function, *arguments):
        program = compile_program(function, *arguments)

        def call(*arrays):
            tensors = [tf.convert_to_tensor(each) for each in arrays]
            # Only XLA traces a program again for other shapes.
            kind = program, *(tuple(each.shape) for each in tensors if use_xla)
            if kind not in seen:
                seen.add(kind)
                nodes.extend(traced(program, *tensors))
            programs.add(function.__name__)
            return function(*tensors)  # Eagerly, which spares the time that XLA takes

        return call

    monkeypatch.setattr(compiling, "_compiled", recording)
    task = kt.load(FIXTURES / FOLDERS[name], dtype=dtype)
    task.model.jit_compile = use_xla
    USES[name](task)
    check(nodes, use_xla)
    if name == "generate" and not use_xla:  # Drafts need a cache that grows.
        assert {"propose_draft", "add_draft", "rewind"} <= programs
