"""The package is lazy, and Keras still loads our files after any order of imports."""

import sys

import pytest
from helpers import ROOT, needs_tensorflow, run

STORED = str(ROOT / "tests/fixtures/models-v2/own.keras")
LOADS = f"keras.models.load_model({STORED!r}).count_params()"
ORDERS = [
    "import keras_transformer; import keras",
    "import keras; import keras_transformer",
    "import keras_transformer; import tensorflow; import keras",
    "import tensorflow; import keras_transformer; import keras",
    "from keras_transformer import TransformerSchedule; import keras",
    "from keras_transformer import TokenizerLayer; import keras",
    "from keras_transformer import Translator; import keras",
    "import keras_transformer.callbacks; import keras",
    "import keras_transformer.backend.basics; import keras",
    "import keras_transformer.layers.attention; import keras",
    "import keras_transformer.decoding.beam_search; import keras",
    "import keras_transformer.data.multi30k; import keras",
]


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize("imports", ORDERS)
def test_keras_loads_our_layers_after(imports):
    assert int(run([sys.executable, "-c", f"{imports}; print({LOADS})"]).stdout) > 0


def test_names_that_need_no_keras_load_none():
    export = str(ROOT / "tests/fixtures/ctranslate2-embed-v2")
    names = (
        f"kt.tune_for_cpu, kt.Tokenizer, kt.TrainingConfig, kt.load({export!r}).embed(['A dog'])"
    )
    loaded = "print([name for name in ('keras', 'tensorflow') if name in sys.modules])"
    program = f"import sys, keras_transformer as kt; {names}; {loaded}"
    assert run([sys.executable, "-c", program]).stdout.strip() == "[]"
