"""A forecaster for noisy series of two waves, whose periods it must read from the past.

Baseline: predicting the mean of the past. Scores are the share of variance explained.
"""

import keras
import numpy as np

import keras_transformer as kt

PAST, FUTURE, PATCH, WIDTH, BATCH = 96, 12, 8, 64, 64


def series(count: int) -> tuple[np.ndarray, np.ndarray]:
    periods = np.random.uniform((8, 24), (16, 60), (count, 1, 2))
    phases, heights = np.random.random((2, count, 1, 2))
    time = np.arange(PAST + FUTURE)[:, None]
    values = (heights * np.sin(2 * np.pi * (time / periods + phases))).sum(-1)
    values += np.random.normal(0, 0.1, values.shape)
    return values[:, :PAST], values[:, PAST:]


def main(steps: int = 700) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    inputs = keras.Input((PAST,))
    x = keras.layers.Dense(WIDTH)(keras.layers.Reshape((PAST // PATCH, PATCH))(inputs))
    x = kt.PositionalEncoding()(x)
    for _ in range(2):
        x = kt.EncoderLayer(2 * WIDTH, 4, normalize_first=True)(x)
    model = keras.Model(inputs, keras.layers.Dense(FUTURE)(x[:, -1]))
    model.compile(
        keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.004, steps)), "mse"
    )
    model.fit(*series(steps * BATCH), batch_size=BATCH, verbose=2)

    past, future = series(500)
    score, baseline = (
        1 - np.mean((guess - future) ** 2) / future.var()
        for guess in (model.predict(past, verbose=0), past.mean(1, keepdims=True))
    )
    print(f"Variance explained in unseen series: {score:.1%}. The past's mean: {baseline:.1%}.")
    return score, baseline


if __name__ == "__main__":
    main()
