"""Text in, vector out: for search, clustering and finding duplicates."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from keras_transformer.data.labels import listed, score_of
from keras_transformer.data.preprocessor import Example
from keras_transformer.errors import InputError, check_choice, check_type
from keras_transformer.files import PathLike
from keras_transformer.tasks.embed.files import evaluation_columns, plain
from keras_transformer.tasks.embed.retrieval import RetrievalReport, retrieval_report
from keras_transformer.tasks.encoder.reports import ScoreReport, check_counts, score_report
from keras_transformer.tasks.encoder.task import ENCODER, EncoderTask
from keras_transformer.tasks.task import EvaluationFiles, Parts
from keras_transformer.tasks.texts import strings
from keras_transformer.tokenizers.vocabulary import Vocabulary

if TYPE_CHECKING:
    import tensorflow as tf

    from keras_transformer.models.embedding_model import EmbeddingModel

_SIMILARITIES = {  # Of vectors along the last axis. Distances are negated, so that more is closer.
    "cosine": lambda a, b: (_unit(a) * _unit(b)).sum(-1),
    "dot": lambda a, b: (a * b).sum(-1),
    "euclidean": lambda a, b: -np.linalg.norm(a - b, axis=-1),
    "manhattan": lambda a, b: -np.abs(a - b).sum(-1),
}


class Embedder(EncoderTask["EmbeddingModel"]):
    """Gives each text a vector, so that texts of like meaning lie close together.

    Args:
        model: An `EmbeddingModel`. Its weights are used as they are at each call.
        tokenizer: The tokenizer that it was trained with.
        max_length: A longer text is cut to so many tokens. By default at most 512.
        prompt: Put before each text, unless a call names another.
        prompts: Those that a call can name, such as {"query": "query: "}.
        include_prompt: Whether the prompt's tokens are pooled with the text's.
        similarity_fn_name: How `similarity`, `evaluate` and training compare two vectors.
    """

    name = "embed"
    parts = Parts(
        keras_engine=f"{ENCODER}.keras_engine:KerasEmbedder",
        ctranslate2_engine=f"{ENCODER}.ctranslate2_engine:CTranslate2Encoder",
        saved_model_engine=f"{ENCODER}.saved_model_engine:ServedEmbedder",
        trainer=f"{__package__}.trainer:EmbedderTrainer",
        serving=f"{__package__}.serving",
        exporting=f"{__package__}.exporting",
    )

    def __init__(
        self,
        model: "EmbeddingModel",
        tokenizer: Vocabulary,
        *,
        max_length: int | None = None,
        prompt: str = "",
        prompts: Mapping[str, str] | None = None,
        include_prompt: bool = True,
        similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] = "cosine",
    ) -> None:
        prompts = {} if prompts is None else prompts
        check_type(str, prompt=prompt)
        check_type(bool, include_prompt=include_prompt)
        check_choice("similarity_fn_name", similarity_fn_name, _SIMILARITIES)
        is_named = isinstance(prompts, Mapping) and "" not in prompts
        if not (is_named and all(isinstance(a, str) for a in (*prompts, *prompts.values()))):
            raise InputError(f"`prompts` must give a string for each name, but is {prompts!r:.80}.")
        super().__init__(model, tokenizer, max_length=max_length)
        if not (include_prompt or self._engine.is_export) and "weighted_mean" in model.pooling:
            raise InputError("`include_prompt=False` cannot go with the pooling weighted_mean.")
        self.prompt, self.prompts, self.include_prompt = prompt, dict(prompts), include_prompt
        self.similarity_fn_name = similarity_fn_name

    @property
    def similarity_fn_name(self) -> str:
        return self._similarity_fn_name

    @similarity_fn_name.setter
    def similarity_fn_name(self, name: str) -> None:
        self._similarity_fn_name = name
        if not self._engine.is_export:
            self.model.usual_similarity = name  # So that its `compile` trains what we measure

    @classmethod
    def from_pretrained(cls, name_or_folder: PathLike, *, revision: str | None = None) -> Self:
        """Imports a sentence-transformers checkpoint, with its pooling, length and prompts.

        Any other encoder gives the mean of its tokens' states.

        Args:
            name_or_folder: A name on the Hugging Face Hub, or a folder of `save_pretrained`.
            revision: A branch, tag or commit on the Hub.
        """
        return cls._imported(name_or_folder, revision)

    def embed(self, texts: Iterable[str], prompt_name: str | None = None) -> np.ndarray:
        """Float32 vectors, (texts, width). `prompt_name` chooses one of `prompts`."""
        texts = strings("texts", texts)
        if prompt_name is not None:
            if not self.prompts:
                raise InputError("This model has no named prompts, so leave `prompt_name` out.")
            check_choice("prompt_name", prompt_name, self.prompts)
        if not self._is_served:
            prompt = prompt_of(self, prompt_name)
            texts = [prompt + text for text in texts]
            return self._outputs(texts, None, unpooled_tokens(self, prompt))
        if prompt_name is None:
            return self._served(text=texts)["embedding"]
        names = [prompt_name] * len(texts)
        return self._served("prompts", text=texts, prompt_name=names)["embedding"]

    def similarity(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """(first, second) scores of two sets of vectors, by `similarity_fn_name`."""
        first, second = np.atleast_2d(first, second)
        if self.similarity_fn_name == "cosine":
            return _unit(first) @ _unit(second).T
        if self.similarity_fn_name == "dot":
            return first @ second.T
        rows = [_SIMILARITIES[self.similarity_fn_name](row, second) for row in first]
        return np.reshape(rows, (len(first), len(second)))

    def evaluate(
        self,
        texts: Iterable[str],
        scores: Iterable[float] | None = None,
        pairs: Iterable[str] | None = None,
        negatives: Iterable[str] = (),
    ) -> RetrievalReport | ScoreReport:
        """How well each text finds its pair or, with `scores`, how well similarity follows those.

        Without scores, each distinct text is a query, and is searched for among all distinct pairs
        and negatives. Both sides get the prompts that they have in training.

        Args:
            texts: The queries, or the first texts. A query may come again with another pair.
            scores: How alike each text and its pair are, on any scale.
            pairs: For each text, a document that it should find, or its second text.
            negatives: Any number of further documents.
        """
        if pairs is None:
            raise InputError("Give each text's match by name: evaluate(texts, pairs=documents).")
        texts, pairs = strings("texts", texts), strings("pairs", pairs)
        negatives = strings("negatives", negatives)
        check_counts(texts, pairs, "pairs")
        if scores is None:
            return self._search_report(texts, pairs, negatives)
        if negatives:
            raise InputError("Give `scores` or `negatives`, not both.")
        check_counts(texts, right := list(scores), "scores")
        found = _SIMILARITIES[self.similarity_fn_name](*np.split(self.embed(texts + pairs), 2))
        return score_report(np.array(list(map(score_of, right))), found)

    def dataset(
        self,
        examples: Iterable[Example],
        *,
        batch_size: int | None = None,
        batch_tokens: int | None = None,
        max_length: int = 256,
        seed: int = 0,
        start_step: int = 0,
        steps: int | None = None,
        fixed_shapes: bool | None = None,
        cache_folder: PathLike | None = None,
    ) -> "tf.data.Dataset":
        """Shuffled batches for the `fit` and `evaluate` of `model`, with its built-in loss.

        A batch holds each of its distinct texts once, packed several to a row, so do not cut or
        join batches. `translation_dataset` explains the other arguments.

        Args:
            examples: (anchor, positive), with any negatives after those, or (text, text, score).
                Anchors get the prompt "query", and their positives and negatives "document",
                "passage" or "corpus". Without such a prompt, a text gets the default one.
            batch_size: The most examples of a batch, over all devices; by default 32.
            batch_tokens: Instead of that, about how many tokens each column of a batch has.
        """
        from keras_transformer.data.dataset import dataset_of
        from keras_transformer.tasks.embed.data import EmbedderPreprocessor, batch_size_of

        size = batch_size_of(batch_size, batch_tokens)
        return dataset_of(
            examples,
            lambda length: EmbedderPreprocessor(self, length, size),
            max_length if batch_tokens is None else batch_tokens,
            max_length,
            seed,
            start_step,
            steps,
            fixed_shapes,
            cache_folder,
        )

    def describe(self) -> str:
        line = f"It will embed up to {self.max_length} tokens as {self._engine.output_dim} numbers."
        if not any(self.prompts.values()):
            return line
        return f"{line} Choose among its prompts with --prompt-name: {listed(list(self.prompts))}."

    @classmethod
    def _read_evaluation_files(cls, files: EvaluationFiles) -> list[Any]:
        from keras_transformer.tasks.corpus import Corpus

        if not files.only("table"):
            raise InputError("Give the texts and their right answers as a `table`.")
        corpus = Corpus.from_pairs(files.table, files.columns, **files.reading)
        return evaluation_columns(list(corpus))

    def _search_report(
        self, texts: list[str], pairs: list[str], negatives: list[str]
    ) -> RetrievalReport:
        spelled: dict[str, str] = {}  # The first spelling of a text stands for all.
        texts, pairs, negatives = (
            [spelled.setdefault(plain(text), text) for text in side]
            for side in (texts, pairs, negatives)
        )
        distinct = dict.fromkeys(filter(str.strip, pairs + negatives))
        documents = {text: number for number, text in enumerate(distinct)}
        right: dict[str, set[int]] = {}
        for text, pair in zip(texts, pairs, strict=True):
            if text.strip() and pair.strip():
                right.setdefault(text, set()).add(documents[pair])
        if not right:
            raise InputError("There is no text with a pair to evaluate.")
        vectors = list(map(self.embed, (list(right), list(documents)), retrieval_prompts(self)))
        similarity: Callable[..., np.ndarray] = self.similarity
        if self.similarity_fn_name == "cosine":  # Normalised once, and not for each few queries
            vectors, similarity = list(map(_unit, vectors)), np.inner
        copies = list(map(documents.get, right))
        return retrieval_report(vectors[0], vectors[1], similarity, list(right.values()), copies)

    def _arguments(self) -> dict[str, Any]:
        names = ("prompt", "include_prompt", "similarity_fn_name")
        own = {name: getattr(self, name) for name in names} | {"prompts": dict(self.prompts)}
        return super()._arguments() | own


def with_model(embedder: Embedder, model: "EmbeddingModel") -> Embedder:
    """The same tokenizer and settings round another model."""
    return Embedder(model, embedder.tokenizer, **embedder._arguments())


def retrieval_prompts(embedder: Embedder) -> list[str | None]:
    """The names of a query's prompt and of a document's, or None for the default one.

    sentence-transformers saves an empty "document" beside a model's "passage", which goes first.
    """
    prompts = embedder.prompts
    names = [name for name in ("document", "passage", "corpus") if name in prompts]
    document = min(names, key=lambda name: not prompts[name], default=None)
    return ["query" if "query" in prompts else None, document]


def prompt_of(embedder: Embedder, name: str | None) -> str:
    return embedder.prompt if name is None else embedder.prompts[name]


def unpooled_tokens(embedder: Embedder, prompt: str) -> int:
    """How many tokens at the start of each text its pooling leaves out: the prompt's, and [CLS]."""
    if embedder.include_prompt or not prompt:
        return 0
    alone, empty = embedder.tokenizer.tokenize([prompt, ""], max_length=embedder.max_length)
    ends_with_special = bool(empty.ids) and alone.ids[-1:] == empty.ids[-1:]
    return len(alone.ids) - ends_with_special


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
