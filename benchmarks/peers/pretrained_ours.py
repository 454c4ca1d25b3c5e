"""Imported models in keras_transformer."""

from pathlib import Path

import numpy as np
from protocol import serve

import keras_transformer as kt


def translation(job):
    translator = kt.Translator.from_pretrained(job.name, prefix=job.prefix)

    def work(name):
        count, beams = job.works[name]
        texts = translator.translate(job.lines[:count], beams, split_sentences=False, protect=False)
        Path(job.folder, f"ours {name}").write_text("\n".join(texts), "utf-8")

    return work


def generation(job):
    model, prompts = kt.from_pretrained(job.name), np.array(job.prompts)
    options = {"max_new_tokens": job.new_tokens, "end_token_id": None}
    return lambda name: np.array(model.generate(prompts[: job.works[name]], **options))


serve(translation=translation, generation=generation)
