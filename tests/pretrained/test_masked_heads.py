"""The heads of pre-training against Transformers, in both directions."""

import numpy as np
import pytest
import torch
import transformers
from checkpoints import BERT, ENCODERS, MODERNBERT, assert_same_logits, save_random, with_weights
from helpers import assert_close, length_mask, numpy, randomize

import keras_transformer as kt

IDS, REAL = np.random.default_rng(0).integers(4, 60, (2, 12)), length_mask([12, 5], 12)
OTHERS = [
    ("Bert", BERT | {"hidden_act": "relu"}),
    ("Roberta", BERT | {"hidden_act": "relu"}),  # Its head keeps GELU.
    ("ModernBert", MODERNBERT | {"decoder_bias": False, "classifier_activation": "silu"}),
]
CASES = [
    *((a, b | {"tie_word_embeddings": c}) for a, b in ENCODERS.items() for c in (True, False)),
    *OTHERS,
]


def back_in_transformers(ours, kind, folder):
    back, report = kind.from_pretrained(
        kt.export_transformers(ours, folder), output_loading_info=True
    )
    assert not any(report.values()) and back.config.architectures == [kind.__name__]
    return back


@pytest.mark.matrix
@pytest.mark.parametrize(("family", "config"), CASES)
def test_a_head_gives_the_logits_of_transformers_there_and_back(family, config, tmp_path):
    theirs = save_random((f"{family}ForMaskedLM", config), tmp_path / "in")
    ours = kt.from_pretrained(tmp_path / "in", task="masked")
    assert ours.tie_embeddings == config.get("tie_word_embeddings", True)
    assert_same_logits(ours, theirs, IDS, REAL)
    back = back_in_transformers(randomize(ours), type(theirs), tmp_path / "out")
    assert_same_logits(ours, back, IDS, REAL)


@pytest.mark.slow
def test_the_tables_are_tied_or_not_as_their_tensors_are(tmp_path):
    theirs = save_random("roberta", tmp_path / "in")
    inputs, outputs = "roberta.embeddings.word_embeddings.weight", "lm_head.decoder.weight"
    with_weights(lambda a: {n.replace(inputs, outputs): a[n] for n in a})(tmp_path / "in")
    assert_same_logits(kt.from_pretrained(tmp_path / "in", task="masked"), theirs, IDS, REAL)

    with_weights(lambda a: a | {inputs: a[outputs], outputs: a[outputs] * 2})(tmp_path / "in")
    theirs.lm_head.decoder.weight = torch.nn.Parameter(theirs.lm_head.decoder.weight * 2)
    ours = kt.from_pretrained(tmp_path / "in", task="masked")
    assert_same_logits(ours, theirs, IDS, REAL)
    assert_same_logits(ours, back_in_transformers(ours, type(theirs), tmp_path / "out"), IDS, REAL)


@pytest.mark.matrix
@pytest.mark.filterwarnings("ignore:The task head")
@pytest.mark.parametrize(
    ("family", "kind"), [("ModernBert", "ForSequenceClassification"), ("Bert", "Model")]
)
def test_a_checkpoint_without_the_head_is_refused_and_a_new_head_goes_back(family, kind, tmp_path):
    save_random((family + kind, ENCODERS[family]), tmp_path / "in")
    with pytest.raises(kt.InputError, match="no trained head for masked tokens.*`init_from`"):
        kt.from_pretrained(tmp_path / "in", task="masked")
    ours = kt.MaskedLanguageModel(kt.from_pretrained(tmp_path / "in"))
    back = back_in_transformers(ours, getattr(transformers, f"{family}ForMaskedLM"), tmp_path / "o")
    assert_same_logits(ours, back, IDS, REAL)


def test_a_family_without_the_head_is_refused(tmp_path):
    save_random("gpt2", tmp_path)
    with pytest.raises(kt.InputError, match="gpt2 guesses no masked tokens"):
        kt.from_pretrained(tmp_path, task="masked")
    with pytest.raises(kt.InputError, match="has no `labels`"):
        kt.from_pretrained(tmp_path, task="masked", labels=2)


@pytest.mark.slow
@pytest.mark.downloads
@torch.no_grad()
def test_bert_gives_the_logits_of_transformers_at_a_mask():
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = np.array([tokenizer("The capital of France is [MASK].")["input_ids"]])
    place = ids[0].tolist().index(tokenizer.mask_token_id)
    theirs = transformers.BertForMaskedLM.from_pretrained(name)(torch.tensor(ids)).logits.numpy()
    ours = kt.from_pretrained(name, task="masked")
    found = numpy(ours({"token_ids": ids, "mask_positions": np.array([[place]])}))[0, 0]
    assert_close([found, ours(ids)], [theirs[0, place], theirs], 1e-3)
    assert tokenizer.decode([found.argmax()]) == "paris"
