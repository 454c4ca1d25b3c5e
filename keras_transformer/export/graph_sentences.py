"""Cutting lines into sentences in a graph, by rules that follow Python's splitter."""

import tensorflow as tf

from keras_transformer.backend import Tensor
from keras_transformer.export.graph_strings import CUT, replace
from keras_transformer_runtime.text.patterns import SPACES
from keras_transformer_runtime.text.sentences import sentence_ranges

# What stands for a span until it is put back: a word, a number, a tag, an emoji, a block's tag
WORD, NUMBER, TAG, EMOJI, BLOCK = "\x02\x03\x04\x05\x06"
GAP = f"[{SPACES}{TAG}{EMOJI}{BLOCK}]"
_GLUE = "\x07"  # Before a gap that ends no sentence
_CLOSING = "[\"'”’»)\\]」』]*"
# Each counts only if Python's splitter agrees, which depends on what follows it.
_ABBREVIATIONS = """
    Mr Mrs Ms Dr Prof St Mt Jr Sr Gen Gov Sen Rep Rev Capt Col Lt Sgt Hon Pres Messrs Inc Ltd Co
    Corp Bros Dept Univ Ave Blvd Rd Ft No Nos Fig Vol Jan Feb Mar Apr Jun Jul Aug Sep Sept
    Oct Nov Dec vs etc approx ca cf al pp no fig vol ft lb lbs oz min sec hr e.g i.e
    a.m p.m U.S U.K U.N Ph.D A B J T I a b
""".split()
_FOLLOWERS = {r"\p{Lu}": "Smith", r"\p{Ll}": "walks", f"[0-9{NUMBER}]": "5"}
_SENTENCE_STARTERS = """
    A An The He She It They We I You This That There These Those In But And Two Three Some Then
    What When Where Why How Who Is Are Do Did Can However His Her Their Our My If As At On For
""".split()


def cut_into_segments(lines: Tensor, split: bool, trim: bool) -> tf.RaggedTensor:
    """Each line's sentences, and the gaps between them and round them."""
    if split:
        lines = replace(_glued(lines), f"([.!?؟।]{_CLOSING})({GAP}+)", f"\\1{CUT}\\2{CUT}")
        lines = replace(lines, f"([。！？]+{_CLOSING})({GAP}*)", f"\\1{CUT}\\2{CUT}")
        lines = replace(lines, f"{GAP}*(?:{BLOCK}|\n\n){GAP}*", f"{CUT}\\0{CUT}")
    if split or trim:
        lines = replace(replace(lines, f"^{GAP}+", f"\\0{CUT}"), f"{GAP}+$", f"{CUT}\\0")
    return tf.strings.split(replace(lines, _GLUE, ""), CUT)


def _glued(lines: Tensor) -> Tensor:
    for follower, example in _FOLLOWERS.items():
        words = "|".join(_pattern(word) for word in _ABBREVIATIONS if _goes_on(word, example))
        for _ in range(2):  # Matches cannot overlap, as those of "J. K. Rowling" would.
            lines = replace(
                lines, f"((?:^|[^\\pL.'’])(?:{words})\\.)( +{follower})", f"\\1{_GLUE}\\2"
            )
    ending = "|".join(_pattern(word) for word in _ABBREVIATIONS if not _goes_on(word, "The"))
    starters = "|".join(word for word in _SENTENCE_STARTERS if not _goes_on("U.S", word))
    lines = replace(lines, f"((?:^|[^\\pL.])(?:{ending})\\.){_GLUE}( +(?:{starters}) )", r"\1\2")
    lines = replace(lines, '([!?.]["”’)]|\\.\\.\\.)( +\\p{Ll})', f"\\1{_GLUE}\\2")
    for opening, closing in ('""', "“”", "()"):
        more, edge = f"[^{closing}]*", f"[^ {closing}]"
        inside = f"((?:^| )[{opening}]{edge}{more}[.!?])( {more}{edge}[{closing}])"
        for _ in range(3):
            lines = replace(lines, inside, f"\\1{_GLUE}\\2")
    return lines


def _goes_on(word: str, follower: str) -> bool:
    return len(list(sentence_ranges(f"They met {word}. {follower} there.", "en"))) == 1


def _pattern(word: str) -> str:
    """J stands for any initial."""
    return "[A-HJ-Z]" if word == "J" else word.replace(".", r"\.")
