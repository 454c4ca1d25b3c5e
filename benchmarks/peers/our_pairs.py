"""An embedder of keras_transformer learns from pairs. It packs each batch within the timing."""

import functools
import json
from pathlib import Path

from protocol import serve

import keras_transformer as kt
from keras_transformer.optimization.adam import FusedAdam


def pairs(job):
    embedder = kt.load(f"{job.folder}/model")
    embedder.model.compile(FusedAdam(job.rate, epsilon=1e-8, global_clipnorm=1.0))
    data = {
        work: functools.reduce(lambda a, b: a.concatenate(b), map(embedder.dataset, batches))
        for work, batches in json.loads(Path(job.folder, "requests").read_text()).items()
    }
    return lambda work: embedder.model.fit(data[work], shuffle=False, verbose=0)


serve(pairs=pairs)
