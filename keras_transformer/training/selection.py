"""Choosing the model that a training folder offers: the best by validation, or else the last."""

import hashlib

from keras_transformer.evaluation import Evaluation
from keras_transformer.training.checkpoints import Checkpoints
from keras_transformer.training.folder import TrainingFolder
from keras_transformer.training.monitors import AttentionImages, Bleu
from keras_transformer.training.progress import say
from keras_transformer.training.step_callback import Logs, StepCallback
from keras_transformer.training.strategy import is_chief, sum_over_workers
from keras_transformer.translator import Translator


class ModelSelection(StepCallback):
    """At each checkpoint: validates, stores the model if it is the best so far, and may stop.

    Args:
        folder: Its record keeps the validation scores, so that they outlive an interruption.
        candidate: A translator with a spare model, which receives the weights to judge.
        every: Steps between checkpoints.
        bleu: Validates; None without validation text.
        pictures: Draws attention at each validation.
        patience: Stop after so many validations without a better one.
    """

    def __init__(
        self,
        folder: TrainingFolder,
        candidate: Translator,
        every: int,
        bleu: Bleu | None,
        pictures: AttentionImages | None,
        patience: int | None,
    ) -> None:
        super().__init__(every)
        self._folder, self._candidate, self._patience = folder, candidate, patience
        self._bleu, self._pictures = bleu, pictures
        text = hashlib.sha256(repr(bleu._pairs).encode()).hexdigest() if bleu else None
        if folder.record.get("validation_text", text) != text:
            folder.record["validations"] = {}  # Scores on other text do not compare.
        folder.record["validation_text"] = text
        self._scores: dict[str, list[float]] = folder.record["validations"]

    def is_out_of_patience(self) -> bool:
        steps = [name for name in self._scores if name.startswith("step")]
        if not (self._patience and steps):
            return False
        return len(steps) - 1 - steps.index(max(steps, key=self._rank)) >= self._patience

    def finish(self, checkpoints: Checkpoints) -> None:
        """Lets the average of the last checkpoints compete, and says which model won."""
        if self._bleu:
            steps = checkpoints.average(self._candidate.model)
            name = f"the average of steps {', '.join(map(str, steps))}"
            if len(steps) > 1 and name not in self._scores:
                self._judge(name, self._bleu._evaluate(self._candidate, None))
        chosen = max(self._scores, key=self._rank, default=f"step {self.step}")
        say(f"The model in {self._folder.path} is {chosen}.")

    def consider(self, step: int, weights: list) -> None:
        if f"step {step}" in self._scores:
            return
        self._candidate.model.set_weights(weights)
        if self._bleu is None:
            self._candidate.save(self._folder.path, overwrite=True)
            return
        self._judge(f"step {step}", self._bleu._evaluate(self._candidate, step))
        if self._pictures:
            self._pictures._draw(self._candidate, step)

    def _act(self, step: int, logs: Logs) -> None:
        if is_chief():
            self.consider(step, self.model.get_weights())
        strategy = getattr(self.model, "distribute_strategy", None)
        if sum_over_workers(strategy, [int(is_chief() and self.is_out_of_patience())])[0]:
            self.model.stop_training = True

    def _judge(self, name: str, result: Evaluation) -> None:
        self._scores[name] = [result.bleu, result.perplexity]
        is_best = max(self._scores, key=self._rank) == name
        if is_best:
            self._candidate.save(self._folder.path, overwrite=True)
        self._folder.save_record()
        say(
            f"Validation of {name}: perplexity {result.perplexity:.2f}, "
            f"greedy BLEU {result.bleu:.2f}{' (best)' if is_best else ''}"
        )

    def _rank(self, name: str) -> tuple[float, float]:
        bleu, perplexity = self._scores[name]
        return bleu, -perplexity
