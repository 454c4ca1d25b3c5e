"""A Vision Transformer for scikit-learn's 8 x 8 handwritten digits.

Baseline: the digit whose mean image is nearest. `pretrained_vit` puts the weights of a published
ViT into the same layers, and needs the `pretrained` extra.
"""

import json
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_transformer as kt

WIDTH, BATCH = 48, 64


def pretrained_vit(name: str = "google/vit-base-patch16-224") -> keras.Model:
    """From (batch, height, width, 3) images in [-1, 1] to the logits of its classes."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    stored = load_file(hf_hub_download(name, "model.safetensors"))
    width, patch, epsilon = (config[n] for n in ("hidden_size", "patch_size", "layer_norm_eps"))

    def loaded(layer, x, *modules):
        """Applies a layer that has their weights. PyTorch's kernels are transposed."""
        outputs = layer(x)
        arrays = [stored[f"{module}.{kind}"] for module in modules for kind in ("weight", "bias")]
        arrays = [a.transpose(2, 3, 1, 0) if a.ndim == 4 else a.T for a in arrays]
        layer.set_weights([a.reshape(w.shape) for a, w in zip(arrays, layer.weights, strict=True)])
        return outputs

    images = keras.Input((config["image_size"], config["image_size"], 3))
    patches = keras.layers.Conv2D(width, patch, strides=patch)
    x = loaded(patches, images, "vit.embeddings.patch_embeddings.projection")
    # The class token is a row of zeros, whose trained value joins the first position's.
    x = keras.layers.ZeroPadding1D((1, 0))(keras.layers.Reshape((-1, width))(x))
    positions, table = (
        kt.LearnedPositionalEncoding(x.shape[1]),
        stored["vit.embeddings.position_embeddings"][0],
    )
    x = positions(x)
    positions.set_weights(
        [np.vstack([table[0] + stored["vit.embeddings.cls_token"][0], table[1:]])]
    )
    modules = [f"attention.attention.{role}" for role in ("query", "key", "value")]
    modules += ["attention.output.dense", "layernorm_before"]
    modules += ["intermediate.dense", "output.dense", "layernorm_after"]
    for depth in range(config["num_hidden_layers"]):
        layer = kt.EncoderLayer(
            config["intermediate_size"],
            config["num_attention_heads"],
            activation=config["hidden_act"],
            layer_norm_epsilon=epsilon,
            normalize_first=True,
        )
        x = loaded(layer, x, *(f"vit.encoder.layer.{depth}.{module}" for module in modules))
    x = loaded(keras.layers.LayerNormalization(epsilon=epsilon), x[:, 0], "vit.layernorm")
    return keras.Model(images, loaded(keras.layers.Dense(len(config["id2label"])), x, "classifier"))


def main(steps: int = 700) -> tuple[float, float]:
    keras.utils.set_random_seed(0)
    digits = load_digits()
    images, labels = digits.images[..., None] / 16, digits.target
    test, training = np.split(np.random.permutation(len(labels)), [360])

    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            keras.layers.Conv2D(WIDTH, 2, strides=2),  # 16 patches of 2 x 2
            keras.layers.Reshape((16, WIDTH)),
            kt.LearnedPositionalEncoding(16),
            kt.EncoderLayer(2 * WIDTH, 4, 0.1, activation="gelu", normalize_first=True),
            kt.EncoderLayer(2 * WIDTH, 4, 0.1, activation="gelu", normalize_first=True),
            keras.layers.LayerNormalization(),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(0.004, steps))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    chosen = np.random.choice(training, steps * BATCH)
    model.fit(images[chosen], labels[chosen], batch_size=BATCH, verbose=2)

    _, accuracy = model.evaluate(images[test], labels[test], verbose=0)
    means = np.stack([images[training][labels[training] == digit].mean(0) for digit in range(10)])
    nearest = np.square(images[test, None] - means).sum((2, 3, 4)).argmin(1)
    baseline = np.mean(nearest == labels[test])
    print(f"Accuracy on unseen digits: {accuracy:.1%}. The nearest mean image: {baseline:.1%}.")
    return accuracy, baseline


if __name__ == "__main__":
    main()
