"""Scores of a translated corpus."""

import dataclasses
import unicodedata
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Cased sacreBLEU and chrF from 0 to 100, and the unsmoothed perplexity of a target token."""

    bleu: float
    chrf: float
    perplexity: float
    signature: str
    chrf_signature: str


def evaluate_translations(
    translations: Sequence[str], references: Sequence[str], perplexity: float
) -> Evaluation:
    import sacrebleu

    bleu, chrf = sacrebleu.BLEU(force=True), sacrebleu.CHRF()
    # Translations come out composed, as the tokenizer saw all of its text.
    composed = [[unicodedata.normalize("NFC", reference) for reference in references]]
    return Evaluation(
        bleu=bleu.corpus_score(translations, composed).score,
        chrf=chrf.corpus_score(translations, composed).score,
        perplexity=perplexity,
        signature=str(bleu.get_signature()),
        chrf_signature=str(chrf.get_signature()),
    )
