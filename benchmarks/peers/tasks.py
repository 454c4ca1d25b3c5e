"""A task of keras_transformer, from its model folder."""

import functools

import numpy as np
from protocol import numbered_works, request_works, serve

import keras_transformer as kt
from keras_transformer.optimization.adam import FusedAdam


def embedding(job):
    return request_works(job, kt.load(f"{job.folder}/model").embed)


def translating(job):
    return request_works(job, kt.load(f"{job.folder}/model").translate)


def generating(job):
    generator, options = kt.load(f"{job.folder}/model"), {"draft": job.draft} if job.draft else {}
    generate = functools.partial(generator.generate, **options)
    return numbered_works(job, lambda prompt: generate([prompt]))


def batching(job):
    return numbered_works(job, kt.load(f"{job.folder}/model").generate)


def classifying(job):
    model = kt.load(f"{job.folder}/model").model
    model.compile(FusedAdam(3e-4, epsilon=1e-8, global_clipnorm=1.0))

    def step(batch):
        ids, mask, labels = map(np.array, batch)
        inputs = {"token_ids": ids, "padding_mask": mask, "segment_ids": 0 * ids}
        model.train_on_batch(inputs, labels)

    return request_works(job, step)


serve(
    embedding=embedding,
    translating=translating,
    generating=generating,
    batching=batching,
    classifying=classifying,
)
