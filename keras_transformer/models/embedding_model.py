"""One vector for each text, as in Sentence-BERT (Reimers and Gurevych, 2019)."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict, Unpack

import keras
from keras import ops

from keras_transformer.backend.basics import Tensor
from keras_transformer.errors import check_at_least, check_choice
from keras_transformer.layers.base import KerasOptions, register
from keras_transformer.layers.masks import all_of
from keras_transformer.layers.pooling import POOLINGS, pool
from keras_transformer.layers.sublayers import built
from keras_transformer.models.encoder_model import EncoderModel
from keras_transformer.models.fitting import CompileOptions
from keras_transformer.models.headed_model import FINE_TUNING_RATE, HeadedModel
from keras_transformer.optimization.adam import FusedAdam
from keras_transformer.optimization.pair_objective import PairObjective


class Projection(TypedDict):
    """The arguments of a `keras.layers.Dense`."""

    units: int
    activation: NotRequired[str]
    use_bias: NotRequired[bool]


@register
class EmbeddingModel(HeadedModel):
    """From an encoder's inputs to float32 (batch, output_dim) vectors.

    A dictionary of inputs may also have a `pooling_mask`, which is False at tokens that the encoder
    reads but the pooling leaves out, such as a prompt's. Where "position_ids" pack several texts
    into a row, a (batch, texts, length) mask gives (batch, texts, output_dim) vectors.

    >>> encoder = kt.EncoderModel(100, num_layers=1, hidden_dim=32, intermediate_dim=64)
    >>> tuple(kt.EmbeddingModel(encoder, normalize=True)(np.array([[5, 6, 0]])).shape)
    (1, 32)
    """

    usual_similarity = "cosine"  # That of `compile`. An `Embedder` sets it to its own.

    def __init__(
        self,
        encoder: EncoderModel,
        *,
        pooling: str | Sequence[str] = "mean",
        projections: Sequence[Projection] = (),
        normalize: bool = False,
        truncate_dim: int | None = None,
        **kwargs: Unpack[KerasOptions],
    ) -> None:
        """Pools the encoder's states, projects the result, and normalises it.

        Args:
            encoder: An `EncoderModel` or an `ImageEncoder`, which is shared and not copied.
            pooling: "first", "last", "max", "mean", "sqrt_mean" or "weighted_mean", over the real
                tokens. The vectors of several are joined.
            projections: The `units`, `activation` and `use_bias` of each dense layer that follows.
            normalize: Scale each vector to a length of 1.
            truncate_dim: Keep only so many numbers of each vector, after all else.
        """
        super().__init__(encoder, **kwargs)
        self.pooling = (pooling,) if isinstance(pooling, str) else tuple(pooling)
        for kind in self.pooling or (None,):
            check_choice("pooling", kind, POOLINGS)
        check_at_least(1, truncate_dim=truncate_dim)
        self.normalize, self.truncate_dim = normalize, truncate_dim
        self.dense_layers = [keras.layers.Dense(**each, dtype="float32") for each in projections]
        self.build()

    @property
    def projections(self) -> list[dict[str, Any]]:
        configs = (dense.get_config() for dense in self.dense_layers)
        return [{name: each[name] for name in Projection.__annotations__} for each in configs]

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        self.output_dim: int = len(self.pooling) * self.encoder.hidden_dim
        for dense in self.dense_layers:
            self.output_dim = built(self, dense, (None, self.output_dim)).units
        self.output_dim = min(self.output_dim, self.truncate_dim or self.output_dim)

    def call(self, inputs: Any, training: bool | None = None) -> Tensor:
        is_pooled = inputs.get("pooling_mask") if isinstance(inputs, Mapping) else None
        if is_pooled is not None:
            inputs = {name: value for name, value in inputs.items() if name != "pooling_mask"}
        if is_pooled is None or len(is_pooled.shape) < 3:
            return self._projected(self._pooled(inputs, self.pooling, training, is_pooled))
        x = self._projected(self._pooled_apart(inputs, is_pooled, training))
        return ops.reshape(x, (*ops.shape(is_pooled)[:2], self.output_dim))

    def _pooled_apart(self, inputs: Any, is_pooled: Tensor, training: bool | None) -> Tensor:
        """`_pooled` for packed rows, with one row for each of the (batch * texts) texts."""
        (rows, texts, length), width = ops.shape(is_pooled), self.encoder.hidden_dim
        mask = self.encoder.compute_mask(inputs)
        mask = all_of(ops.cast(is_pooled, "bool"), None if mask is None else mask[:, None])
        if self.pooling == ("first",):
            places = ops.cast(ops.argmax(ops.cast(mask, "int32"), axis=2), "int32")
            states, length = self._states_at(inputs, places, training), 1
            mask = ops.any(mask, axis=2)
        else:
            states = self.encoder(inputs, training=training)
            states = ops.broadcast_to(states[:, None], (rows, texts, length, width))
        states = ops.reshape(states, (rows * texts, length, width))
        mask = ops.reshape(mask, (rows * texts, length))
        return ops.concatenate([pool(states, mask, kind) for kind in self.pooling], axis=1)

    def _projected(self, x: Tensor) -> Tensor:
        for dense in self.dense_layers:
            x = dense(x)
        if self.normalize:
            x *= ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis=1, keepdims=True), 1e-24))
        return x[:, : self.truncate_dim] if self.truncate_dim else x

    def compile(  # type: ignore[override]
        self,
        optimizer: Any = None,
        loss: Any = None,
        *,
        similarity: str | None = None,
        scale: float | None = None,
        accumulation_steps: int = 1,
        **kwargs: Unpack[CompileOptions],
    ) -> None:
        """Keras's `compile`, with defaults for fine-tuning on the batches of `Embedder.dataset`.

        Each anchor learns to find its positive among the batch's other texts, on all replicas.
        Pairs with scores learn their order. The logged accuracy is how often that succeeds.

        Args:
            optimizer: Any Keras optimizer; by default Adam at a rate of 5e-5.
            loss: Leave it out for the built-in one. A loss of your own gets the vectors, and needs
                batches of your own.
            similarity: "cosine", "dot", "euclidean" or "manhattan". By default it is that of the
                model's `Embedder`, or else the first.
            scale: The factor from similarities to logits, which is 1 over the temperature. By
                default 20, or 1 for "manhattan" and where the vectors' lengths count.
            accumulation_steps: Work through each batch in so many parts, to save memory. The update
                stays the same, at the cost of a second forward pass.
        """
        optimizer = FusedAdam(FINE_TUNING_RATE) if optimizer is None else optimizer
        if loss is not None or self._takes_keras_step or self._overrides("train_step"):
            ignored = {"similarity": similarity, "scale": scale}
            return self._compile_own_loss(optimizer, loss, accumulation_steps, ignored, kwargs)
        similarity = similarity or self.usual_similarity
        is_bounded = similarity == "cosine" or (self.normalize and similarity != "manhattan")
        scale = (20.0 if is_bounded else 1.0) if scale is None else scale
        objective = PairObjective(
            self, self._real_targets, similarity, scale, accumulation_steps=accumulation_steps
        )
        return self._compile_objective(optimizer, objective, kwargs)
