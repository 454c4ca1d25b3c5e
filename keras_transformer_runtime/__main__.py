"""Starts the `keras-transformer` command.

These settings must be made before TensorFlow loads, and the library must not change its user's
environment.
"""

import os
import re
import sys


def main() -> None:
    # oneDNN speeds up large products, but its cost for each op slows decoding down.
    is_training = sys.argv[1:2] in (["train"], ["demo"])
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1" if is_training else "0")
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    screen = os.dup(2)
    try:
        if quiet:  # Some start-up lines are written before TensorFlow reads its log level.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        from keras_transformer import cli

        if _suits_lanes():
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        os.dup2(screen, 2)
    sys.exit(cli.main())


def _suits_lanes() -> bool:
    """Whether each core should take its own part of the work, instead of a share of every op."""
    from keras_transformer.backend.hardware import MOST_LANES, core_count, has_gpu

    is_typed = sys.argv[1:2] == ["translate"] and os.isatty(0)
    uses_xla = re.search("--use[-_]xla[ =]True", " ".join(sys.argv))
    return core_count() <= MOST_LANES and not (is_typed or uses_xla or has_gpu())


if __name__ == "__main__":
    main()
