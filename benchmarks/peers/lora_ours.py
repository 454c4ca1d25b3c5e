"""Our LoRA, with the optimizer that `train` gives a generator."""

import math

from lora_protocol import lora_works
from protocol import serve

import keras_transformer as kt
from keras_transformer.optimization.adam import FusedAdam


def training(job):
    model = kt.from_pretrained(job.model)

    def adapt():
        model.enable_lora(job.rank)
        model.compile(FusedAdam(1e-4, epsilon=1e-8, global_clipnorm=1.0), label_smoothing=0.0)
        parameters = sum(math.prod(weight.shape) for weight in model.trainable_weights)
        return parameters, lambda *batch: model.train_on_batch(*batch, return_dict=True)["loss"]

    return lora_works(job, adapt)


serve(training=training)
