"""A cross-encoder of keras_transformer, from its checkpoint."""

from protocol import request_works, serve

import keras_transformer as kt


def reranking(job):
    classifier = kt.Classifier.from_pretrained(job.name)
    return request_works(job, lambda request: classifier.classify(*request))


serve(reranking=reranking)
