"""A generator's SavedModel in a session, as TF Serving runs it, without the package."""

import tensorflow.compat.v1 as tf
import tensorflow_text  # noqa: F401
from protocol import request_works, serve


def generating(job):
    session = tf.Session(graph=tf.Graph())
    signature = tf.saved_model.load(session, ["serve"], job.export).signature_def["generate"]
    settings = {"max_new_tokens": job.new_tokens, "temperature": 0.0, "top_p": 1.0, "seed": 0}

    def answer(prompts):
        inputs = {name: [value] * len(prompts) for name, value in settings.items()}
        feeds = {signature.inputs[a].name: b for a, b in (inputs | {"prompt": prompts}).items()}
        found = session.run({a: b.name for a, b in signature.outputs.items()}, feeds)
        assert not any(found["error"]), found["error"]

    return request_works(job, answer)


serve(generating=generating)
