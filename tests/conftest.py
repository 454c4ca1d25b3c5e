import collections
import gc
import itertools
import os
import shutil
import sys
from unittest import mock

# Set before TensorFlow loads, and inherited by the programs that tests start.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Both make the small computations of the tests start sooner.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# For a CPU, XLA compiles three times as fast with its older emitters and no optimisation by LLVM.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
        "--xla_cpu_parallel_codegen_split_count=1 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    )
os.environ["NO_GCE_CHECK"] = "true"
# Each core has a worker already, and these libraries' threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Without cached bytecode, each program that a test starts would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Imports and traces make millions of objects that live on, so frequent collections find little.
gc.set_threshold(100_000, 10, 10)

import keras  # noqa: E402
import pytest  # noqa: E402

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


# These have few tests, but long ones.
START_FIRST = ("test_backends.py", "test_examples.py", "test_ablations.py", "test_resuming.py")
# Its first step on two replicas takes many times as long in a worker that has run much else.
START_FIRST += ("test_strategies.py",)


def pytest_addoption(parser):
    parser.addoption(
        "--each-value",
        action="store_true",
        help="of a test's cases, run just enough to try each value of each parameter",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    mark_the_matrices_slow(items)
    result = yield  # Here `-m` selects.
    if config.getoption("--each-value"):
        items[:] = cases_for_each_value(items)
    if hasattr(config, "workerinput"):
        put_long_files_first(items)
    return result


def cases_for_each_value(items):
    def values_of(item):
        given = item.callspec.params if hasattr(item, "callspec") else {None: None}
        return {(name, id(value)) for name, value in given.items()}

    kept = []
    for _, group in itertools.groupby(items, key=lambda item: item.function):
        cases = list(group)
        untried = set().union(*map(values_of, cases))
        while untried:
            kept.append(max(cases, key=lambda case: len(values_of(case) & untried)))
            untried -= values_of(kept[-1])
    return kept


def put_long_files_first(items):
    """A long file that came last would leave the other worker idle."""
    weights = collections.Counter()
    for item in items:
        weights[item.path] += 20 if item.get_closest_marker("slow") else 1
    items.sort(key=lambda item: (item.path.name not in START_FIRST, -weights[item.path], item.path))


def mark_the_matrices_slow(items):
    """Of a test marked `matrix`, only the first case that is not slow anyway stays quick."""
    started = set()
    for item in items:
        if item.get_closest_marker("matrix") and not item.get_closest_marker("slow"):
            if item.function in started:
                item.add_marker(pytest.mark.slow)
            started.add(item.function)


def pytest_collection_finish():
    gc.freeze()  # All that is imported stays, so no collection needs to look at it.


@pytest.fixture(autouse=True)
def seeded():
    """TensorFlow would also drop its kernels, and optimise each shared model's graphs again."""
    with mock.patch("tensorflow.python.pywrap_tfe.TFE_ContextClearCaches"):
        keras.utils.set_random_seed(0)


@pytest.fixture(scope="session", autouse=True)
def train_on_one_device():
    """`train` would use both logical devices, which only the strategy tests want."""
    with pytest.MonkeyPatch.context() as patch:
        if keras.backend.backend() == "tensorflow":
            from keras_transformer.training import run, strategy

            patch.setattr(run, "choose_devices", lambda: strategy.Devices(None, "the CPU"))
        yield


@pytest.fixture(scope="session")
def pairs():
    from keras_transformer.cli.demo import number_sentences

    return number_sentences(1200)


@pytest.fixture(scope="session")
def tokenizer(pairs):
    import keras_transformer as kt

    return kt.Tokenizer.train([text for pair in pairs for text in pair], 400)


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """A temporary folder that all workers of this run see."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def corpus(pairs, tmp_path_factory):
    """The `TrainingConfig` arguments that name training and validation files."""
    folder = tmp_path_factory.mktemp("corpus")
    sides = [*zip(*pairs[20:], strict=True), *zip(*pairs[:20], strict=True)]
    files = {name: folder / name for name in ("source", "target", "valid_source", "valid_target")}
    for path, lines in zip(files.values(), sides, strict=True):
        path.write_text("\n".join(lines) + "\n", "utf-8")
    return files


@pytest.fixture(scope="session")
def trained(corpus, shared_folder, tmp_path_factory):
    """A training folder whose model translates the demo corpus fairly well."""
    from filelock import FileLock
    from helpers import SMALL_RUN

    import keras_transformer as kt

    options = {"hidden_dim": 32, "intermediate_dim": 64, "dropout": 0.0, "tensorboard": True}
    options |= {"steps": 400, "checkpoint_every": 200, "batch_tokens": 400, "learning_rate": 0.015}
    folder = shared_folder / "trained-once"
    with FileLock(shared_folder / "training.lock"):
        if not folder.exists():
            kt.train(kt.TrainingConfig(output=folder, **corpus, **SMALL_RUN | options))
    return shutil.copytree(folder, tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture(scope="session")
def translator(trained):
    import keras_transformer as kt

    return kt.Translator.load(trained)
