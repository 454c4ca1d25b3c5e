"""What the contestants of `lora.py` share."""

import json
import time
from pathlib import Path

import numpy as np
from protocol import request_works


def lora_works(job, adapt):
    """`adapt()` gives the count of trained parameters, and a function from a batch to its loss.

    The wait for the first step starts with that call, once the model is loaded.
    """
    began = time.perf_counter()
    parameters, step = adapt()
    result = Path(job.folder, job.result)

    def train(rows):
        rows = np.array(rows, "int32")
        inputs, targets = rows[:, :-1], rows[:, 1:].copy()
        targets[:, : targets.shape[1] // 2] = -100
        loss = float(step(inputs, targets))
        if not result.exists():
            seconds = time.perf_counter() - began
            result.write_text(
                json.dumps({"seconds": seconds, "parameters": parameters, "loss": loss})
            )

    return request_works(job, train)
