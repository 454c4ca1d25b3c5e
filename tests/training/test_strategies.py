"""An update is the same on one device, two replicas and two workers."""

import concurrent.futures
import functools
import json
import socket

import keras
import numpy as np
import pytest
from helpers import (
    COMMAND,
    ROOT,
    SMALL_RUN,
    assert_close,
    flags,
    needs_tensorflow,
    run,
    run_program,
    small_model,
    token_batch,
)
from programs.one_sgd_step import one_sgd_step

import keras_transformer as kt
from keras_transformer.backend.compiling import xla_function
from keras_transformer.layers.residual import ReplicaDropout
from keras_transformer.models.presets import Recipe
from keras_transformer.training import run as training_run
from keras_transformer.training.strategy import choose_devices

tf = pytest.importorskip("tensorflow")
pytestmark = needs_tensorflow


@pytest.fixture
def strategy():
    return choose_devices().strategy


@functools.cache
def on_one_device(rows, clip_norm):
    return one_sgd_step(tf.distribute.get_strategy(), rows, clip_norm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "clip_norm", "options"),
    [
        (3, None, {}),
        (1, None, {}),
        (3, 0.01, {"accumulation_steps": 2}),
        pytest.param(
            3, None, {"accumulation_steps": 3, "jit_compile": True}, marks=pytest.mark.slow
        ),
        pytest.param(1, None, {"jit_compile": True}, marks=pytest.mark.slow),
    ],
    ids=["unequal tokens", "one replica empty", "clipped and accumulated", "xla", "xla and empty"],
)
def test_two_replicas_equal_one_device(strategy, rows, clip_norm, options):
    assert strategy.num_replicas_in_sync == 2
    expected = on_one_device(rows, clip_norm)
    assert_close(one_sgd_step(strategy, rows, clip_norm, **options), expected)


@pytest.mark.slow
def test_two_replicas_train_a_language_model_as_one_device_does(strategy):
    expected = one_sgd_step(tf.distribute.get_strategy(), 3, None, language_model=True)
    assert_close(one_sgd_step(strategy, 3, None, language_model=True), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "use_xla", "accumulate"),
    [  # Any two of the settings meet here in all their values.
        (None, False, True),
        (None, True, False),
        ("mixed_float16", False, False),
        ("mixed_float16", True, True),
        ("mixed_bfloat16", False, True),
        ("mixed_bfloat16", True, False),
    ],
)
def test_half_precision_xla_and_accumulation_train_together(strategy, dtype, use_xla, accumulate):
    x, y = token_batch()
    with strategy.scope():
        model = small_model(dtype=dtype, use_xla=use_xla, dropout=0.01)
        optimizer = Recipe(warmup_steps=0, learning_rate=0.01).optimizer(16, clip_norm=1.0)
        model.compile(optimizer, accumulation_steps=1 + accumulate)
    losses = model.fit(x, y, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert int(model.optimizer.iterations.numpy()) == 4
    for weight in model.weights:
        np.testing.assert_array_equal(*strategy.experimental_local_results(weight.value))


@pytest.mark.slow
def test_an_overflow_on_one_replica_skips_the_update_on_all(strategy):
    x, y = token_batch()
    with strategy.scope():
        model = small_model(dtype="mixed_float16")
        model.compile(keras.optimizers.SGD(1.0))
    before = model.get_weights()
    model.fit(x, y, sample_weight=np.array([1, 1, 1e5], "float32"), shuffle=False, verbose=0)
    assert_close(model.get_weights(), before, 0)
    assert float(model.optimizer.dynamic_scale.numpy()) == 2**14


@pytest.mark.parametrize("jit_compile", [False, True])
def test_each_replica_draws_its_own_dropout(strategy, jit_compile):
    with strategy.scope():
        layer = ReplicaDropout(0.5)

    def step():
        compiled = xla_function if jit_compile else lambda function: function
        return compiled(lambda: layer(tf.ones(1000), training=True))()

    first, second = tf.function(lambda: strategy.run(step), autograph=False)().values
    assert np.mean(first.numpy() == second.numpy()) == pytest.approx(0.5, abs=0.1)


@pytest.mark.slow
def test_train_resumes_under_a_strategy(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training_run, "choose_devices", choose_devices)
    options = {"source": corpus["source"], "target": corpus["target"]} | SMALL_RUN
    kt.train(kt.TrainingConfig(output=tmp_path / "broken", steps=2, **options))
    resumed, whole = (
        kt.train(kt.TrainingConfig(output=tmp_path / name, steps=4, **options))
        for name in ("broken", "whole")
    )
    assert "CPU:0, CPU:1 (MirroredStrategy" in capsys.readouterr().out
    assert_close(resumed.model.get_weights(), whole.model.get_weights(), 0)


def on_two_workers(start):
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return start(
            index,
            {"TF_CONFIG": config, "PYTHONPATH": str(ROOT / "tests"), "no_grpc_proxy": "127.0.0.1"},
        )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(worker, (0, 1)))


@pytest.mark.slow
def test_two_workers_equal_one_device(tmp_path):
    on_two_workers(
        lambda index, env: run_program(
            "one_sgd_step.py", tmp_path / f"{index}.npz", environment=env
        )
    )
    expected = on_one_device(3, None)
    for index in (0, 1):
        assert_close(list(np.load(tmp_path / f"{index}.npz").values()), expected)


@pytest.mark.slow
def test_the_command_trains_and_resumes_on_two_workers(corpus, tmp_path):
    options = corpus | SMALL_RUN | {"dropout": 0.0, "checkpoint_every": 2, "tensorboard": True}
    for steps in (3, 5):
        command = [
            *COMMAND,
            "train",
            *flags(options | {"output": tmp_path / "two", "steps": steps}),
        ]
        chief, other = on_two_workers(lambda _, env, command=command: run(command, environment=env))
    assert "Resuming from step 3" in other.stdout
    assert "Validation" in chief.stdout and "Validation" not in other.stdout
    assert len(list(tmp_path.glob("two/logs/train/events.*"))) == 2  # One for each start
    run([*COMMAND, "train", *flags(options | {"output": tmp_path / "one", "steps": 5})])
    one, two = (
        np.load(tmp_path / name / "checkpoints/step-00000005.npz") for name in ("one", "two")
    )
    assert_close(two["weights/0"], one["weights/0"], 1e-4)
