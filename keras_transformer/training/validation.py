"""Judging a translator during training, and showing the result in TensorBoard."""

import io
from collections.abc import Iterable
from pathlib import Path

from keras_transformer.training.event_log import EventLog
from keras_transformer.translation.evaluation import Evaluation
from keras_transformer.translation.plots import plot_attention, save_figure
from keras_transformer.translation.translator import Translator
from keras_transformer_runtime.errors import InputError
from keras_transformer_runtime.files import PathLike

_SAMPLE_TRANSLATIONS = 8


class Validation:
    def __init__(
        self, pairs: Iterable[tuple[str, str]], log_dir: PathLike | None, num_beams: int = 1
    ) -> None:
        self.pairs = [pair for pair in pairs if pair[0].strip() and pair[1].strip()]
        if not self.pairs:
            raise InputError("The validation text has no pair with text on both sides.")
        self._log = EventLog(None if log_dir is None else Path(log_dir, "validation"))
        self._num_beams = num_beams

    def evaluate(self, translator: Translator, step: int | None) -> Evaluation:
        """Scores a translator. The result is logged if it belongs to a step."""
        sources, references = zip(*self.pairs, strict=True)
        result = translator.evaluate(sources, references, num_beams=self._num_beams, truncate=True)
        if step is not None and self._log.enabled:
            self._log.scalars(step, {n: getattr(result, n) for n in ("bleu", "chrf", "perplexity")})
            shown = sources[:_SAMPLE_TRANSLATIONS]
            samples = translator.translate(shown, self._num_beams, truncate=True)
            rows = zip(shown, samples, references, strict=False)
            self._log.table(step, "translations", ("Source", "Translation", "Reference"), rows)
        return result


class AttentionPictures:
    def __init__(self, text: str, log_dir: PathLike) -> None:
        self._text, self._log = text, EventLog(Path(log_dir, "attention"))

    def draw(self, translator: Translator, step: int) -> None:
        if not self._log.enabled:
            return
        (translation,) = translator.translate([self._text], num_beams=1)
        for kind in ("encoder", "decoder", "cross"):
            figure = plot_attention(translator, self._text, translation=translation, kinds=[kind])
            png = io.BytesIO()
            save_figure(figure, png)
            size = figure.canvas.get_width_height()
            self._log.image(step, f"attention/{kind}", png.getvalue(), size)
