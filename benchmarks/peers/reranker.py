"""A cross-encoder of keras_transformer, as a Keras model or as its SavedModel."""

import tempfile

from protocol import request_works, serve

import keras_transformer as kt


def reranking(job):
    classifier = kt.Classifier.from_pretrained(job.name)
    if job.is_served:
        classifier = kt.load(kt.export_saved_model(classifier, tempfile.mkdtemp(dir=job.folder)))
    return request_works(job, lambda request: classifier.classify(*request))


serve(reranking=reranking)
