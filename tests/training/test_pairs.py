"""An embedder learns from pairs, with sentence-transformers as the oracle."""

import dataclasses
import itertools
import json
import random
import subprocess
import time

import keras
import numpy as np
import pytest
import torch
from encoder_tasks import save_bert, save_records, stories
from helpers import COMMAND, assert_close, flags, needs_tensorflow, numpy, randomize, run
from plans import planned, said_of_the_text
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import keras_transformer as kt
from keras_transformer.cli.main import main
from keras_transformer.data.batches import TokenBatches
from keras_transformer.data.encoded_corpus import EncodedCorpus
from keras_transformer.optimization import pair_objective
from keras_transformer.tasks.embed import retrieval
from keras_transformer.tasks.embed.data import EmbedderPreprocessor

PROMPTS = {"query": "two dogs: ", "passage": "cats "}
TEXTS = [text for text, *_ in stories()]
TRIPLETS = list(
    zip(TEXTS[:7], TEXTS[12:19], [a[: 9 + 3 * n] for n, a in enumerate(TEXTS[24:31])], strict=True)
)
SCORED = [(a, b, score) for (a, b, _), score in zip(TRIPLETS, [5, 0, 2.5, 1, 1, 4, 3], strict=True)]
WORDS = ("dogs", "cats", "Paris", "Köln", "Zola", "film", "Merkel", "words")
MATCHES = [(f"{a} met {b}", f"The {b} ran to {a}.") for a, b in itertools.combinations(WORDS, 2)]
QUICK = {"steps": 30, "learning_rate": 0.01, "checkpoint_every": 15, "tensorboard": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    save_bert(folder / "bert", "Model", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    parts = [modules.Transformer(str(folder / "bert")), modules.Pooling(16, include_prompt=False)]
    model = SentenceTransformer(modules=parts, prompts=PROMPTS | {"document": PROMPTS["passage"]})
    model.save(str(folder / "theirs"), create_model_card=False)
    kt.Embedder.from_pretrained(folder / "theirs").save(folder / "ours")
    return folder


@pytest.fixture(scope="module")
def embedder(folder):
    return kt.load(folder / "ours")


def batch_of(embedder, examples, shape=None):
    preprocessor = EmbedderPreprocessor(embedder, 64, None)
    return preprocessor.batch(preprocessor.rows(examples), shape)


def their_step(folder, examples):
    """The loss, and the vectors of TEXTS after a step of SGD."""
    model, columns = SentenceTransformer(str(folder / "theirs")), [*zip(*examples, strict=True)]
    if isinstance(examples[0][-1], str):
        loss, labels = losses.MultipleNegativesRankingLoss(model), None
        prompts = [PROMPTS["query"], PROMPTS["passage"], PROMPTS["passage"]]
    else:
        loss, labels, prompts = losses.CoSENTLoss(model), torch.tensor(columns.pop()), [None] * 2
    features = [model.preprocess(list(a), prompt=b) for a, b in zip(columns, prompts, strict=False)]
    (value := loss(features, labels)).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    return value.item(), model.encode(TEXTS)


def our_step(folder, examples, fixed_shapes=None, **options):
    embedder = kt.load(folder / "ours")
    embedder.model.compile(keras.optimizers.SGD(0.05), **options)
    return embedder, embedder.dataset(examples, fixed_shapes=fixed_shapes)


def assert_steps_alike(embedder, data, expected):
    loss = embedder.model.fit(data, verbose=0, shuffle=False).history["loss"][0]
    assert_close([loss, embedder.embed(TEXTS)], list(expected), 2e-4)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("examples", "lanes", "options"),
    [
        (TRIPLETS, 2, {}),
        (SCORED, 1, {}),
        (TRIPLETS, 2, {"accumulation_steps": 4}),
        (SCORED, 1, {"accumulation_steps": 2, "jit_compile": True, "fixed_shapes": True}),
    ],
)
def test_a_step_is_that_of_sentence_transformers(examples, lanes, options, folder, monkeypatch):
    monkeypatch.setattr(pair_objective, "lane_count", lambda: lanes)
    assert_steps_alike(*our_step(folder, examples, **options), their_step(folder, examples))


@pytest.mark.slow
@needs_tensorflow
@pytest.mark.parametrize(
    ("examples", "options"),
    [
        ([each[:2] for each in TRIPLETS[:5]], {}),
        ([("dogs", "Zola"), ("cats", "Paris")], {}),
        (SCORED[:6], {"accumulation_steps": 2}),
    ],
    ids=["unequal shares", "an empty share", "accumulated scores"],
)
def test_two_replicas_make_the_update_of_one_device(examples, options, folder):
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    with strategy.scope():
        embedder, data = our_step(folder, examples, **options)
    assert len(next(iter(data))[1]["rows"]) % 2
    assert_steps_alike(embedder, data, their_step(folder, examples))


@pytest.mark.slow
def test_the_first_pass_of_an_accumulated_step_has_the_dropout_of_the_second(embedder):
    """Otherwise the gradient would belong to other vectors than the loss saw."""
    model = kt.EmbeddingModel.from_config(embedder.model.get_config() | {"dropout": 0.3})
    model.compile(accumulation_steps=2)
    batch = model.objective.batch(batch_of(embedder, TRIPLETS))
    ahead, stacked = numpy(model.objective.totals(batch).whole["vectors"]), batch.split(2)
    for index in range(2):
        part = keras.tree.map_structure(lambda each, index=index: each[index], stacked)
        rows, vectors = numpy((part.targets["rows"], model(part.inputs, training=True)))
        assert_close(ahead[rows[rows > 0] - 1], vectors[rows > 0])
    assert np.abs(ahead - numpy(model(batch.inputs))).max() > 0.01


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("pooling", "similarity", "options"),
    [
        ("first", "euclidean", {"positions": "rotary"}),
        (("max", "last", "sqrt_mean"), "manhattan", {"positions": "bucketed"}),
        ("weighted_mean", "dot", {"positions": "alibi", "attention_window": 3}),
        ("mean", "cosine", {"attention_method": kt.attention.Performer(8)}),
    ],
)
def test_the_loss_follows_the_pooling_and_similarity(pooling, similarity, options, embedder):
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 8, "intermediate_dim": 8}
    model = kt.EmbeddingModel(kt.EncoderModel(400, **sizes, **options), pooling=pooling)
    ours = kt.Embedder(model, embedder.tokenizer, similarity_fn_name=similarity, prompt="the ")
    randomize(model).compile(scale=2.0)
    anchors, positives = zip(*MATCHES[:9], strict=True)
    logits = 2 * ours.similarity(ours.embed(anchors), ours.embed(positives))
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.arange(9))
    for shape in (None, (3, 1)):
        x, y = batch_of(ours, MATCHES[:9], shape)
        assert_close(model.compute_loss(x, y, model(x)), expected.item(), 1e-3)


def test_a_repeated_text_is_encoded_once_and_is_never_its_own_negative(embedder):
    """Against the definition, on random rows of a few texts. Each has two prompts."""
    vectors = {name: embedder.embed(WORDS, name) for name in PROMPTS}
    logits = 20 * embedder.similarity(vectors["query"], vectors["passage"])
    objective = pair_objective.PairObjective(embedder.model, None, "cosine", 20.0)
    for chance in map(random.Random, range(4)):
        rows = [chance.choices(range(6), k=chance.randint(2, 4)) for _ in range(7)]
        candidates, terms = {text for row in rows for text in row[1:]}, []
        for anchor, positive, *_ in rows:
            alike = {anchor}.union(*(row[:2] for row in rows if anchor in row[:2]))
            rivals = logits[anchor, [positive, *candidates - alike]]
            terms.append(np.logaddexp.reduce(rivals) - rivals[0])
        x, y = batch_of(embedder, [[WORDS[text] for text in row] for row in rows])
        assert x["pooling_mask"].any(2).sum() == len(candidates) + len({row[0] for row in rows})
        batch = objective.batch((x, y))
        loss = objective.loss_of(embedder.model(x), batch, batch.totals())
        assert_close(loss, np.mean(terms), 1e-4)


def test_a_batch_is_a_function_of_the_seed_and_the_step(embedder):
    def batches(seed):
        rows = EncodedCorpus.in_memory(MATCHES, EmbedderPreprocessor(embedder, 64, 9))
        return TokenBatches(rows, 256, seed)

    first = list(batches(0).between(0, 8))
    assert [y["is_pair"].sum() for _, y in first] == [7] * 8
    np.testing.assert_equal(batches(0).at(5), first[5])
    ids = [x["token_ids"].tolist() for x, _ in (*first, batches(1).at(0))]
    assert all(ids.count(each) == 1 for each in ids)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        (["a text"], "must be .anchor, positive."),
        ([("a", "b", ["c", "d"])], "with any negatives after those"),
        ([("a", 1)], "must be .anchor, positive."),
        ([("a", "b", "4.5"), ("c", "d", "1")], "A score must be a number"),
        ([("a", "b", 4.5), ("c", "d", "e")], "Some pairs have a score"),
        ([("a", " "), ("a", "b", None)], "no pair to train on"),
    ],
)
def test_examples_of_another_form_are_refused(examples, message, embedder):
    with pytest.raises(kt.InputError, match=message):
        embedder.dataset(examples)


def test_batches_of_another_form_are_refused(embedder):
    objective = pair_objective.PairObjective(embedder.model, None, "cosine", 20.0)
    x, y = batch_of(embedder, TRIPLETS)
    with pytest.raises(kt.InputError, match="batches of `Embedder.dataset`"):
        objective.batch((x, np.zeros(len(y["rows"]))))
    cut = objective.batch(keras.tree.map_structure(lambda each: each[1:], (x, y)))
    with pytest.raises(kt.InputError, match="missing or repeated"):
        objective.share(cut, cut.totals(), False)


def test_a_search_is_scored_as_in_sentence_transformers(embedder, folder, monkeypatch):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", 100)
    pairs = MATCHES + [(MATCHES[0][0], text) for text in TEXTS[:12]]
    # This query has just 8 wrong documents, so even a random model finds a right one in ten.
    pairs += [(MATCHES[1][0], text) for text in (*TEXTS, *(b for _, b in MATCHES[:20]))]
    queries, documents = zip(*pairs, strict=True)
    right = {query: {b for a, b in pairs if a == query} for query in queries}
    theirs = evaluation.InformationRetrievalEvaluator(
        {a: a for a in queries}, {a: a for a in (*documents, *TEXTS)}, right, write_csv=False
    )(SentenceTransformer(str(folder / "theirs")))
    ours = embedder.evaluate(queries, pairs=documents, negatives=[*TEXTS, f"{TEXTS[0]} "])
    names = ("recall@1", "recall@10", "mrr@10", "ndcg@10")
    assert dataclasses.astuple(ours) == pytest.approx(
        [*(theirs[f"cosine_{a}"] for a in names), 28, 64]
    )
    assert 0 < ours.mrr_at_10 < 1


def test_a_tie_is_lost_and_a_query_is_not_its_own_wrong_answer():
    documents = np.array([[1.0], [1.0], [2.0]])
    report = retrieval.retrieval_report(np.ones((2, 1)), documents, np.inner, [{0}] * 2, [2, None])
    assert (report.recall_at_1, report.mrr_at_10) == (0, pytest.approx((1 / 2 + 1 / 3) / 2))


def test_the_command_evaluates_both_kinds(embedder, folder, tmp_path, capsys):
    for keys, rows in (
        (("anchor", "positive", "negative"), TRIPLETS),
        (("text1", "text2", "score"), [*SCORED, ("Total", "", 16.5)]),
    ):
        table = save_records(tmp_path / "table.jsonl", keys, rows)
        assert main(["evaluate", str(folder / "ours"), "--table", str(table), "--json"]) == 0
    search, scored = map(json.loads, capsys.readouterr().out.splitlines())
    first, second, scores = zip(*SCORED, strict=True)
    assert (search["queries"], search["documents"]) == (7, 14)
    assert scored["spearman"] == embedder.evaluate(first, scores, second).spearman


def table_of(tmp_path, text, name="table.csv"):
    (tmp_path / name).write_text(text, "utf-8")
    return tmp_path / name


A, B, C = "The dogs ran.", "Two cats sat.", "Zola met her."


@pytest.mark.parametrize(
    ("text", "columns", "example"),
    [
        (f"Negative,id,Positive,Anchor\n{C},7,{B},{A}", None, (A, B, C)),
        (
            f"query,answer,negative_1,negative_2,negative_3,url\n{A},{B},{C},,{A},x",
            None,
            (A, B, C, A),
        ),
        (f"score;sentence2;sentence1;genre\n4,5;{B};{A};news", None, (A, B, 4.5)),
        (f"sentence1;sentence2;score\n{A};{B};4,750\n{A};{C};3,8", None, (A, B, 4.75)),
        (f"query,answer,year\n{A},{B},2019", None, (A, B)),
        (f"query,answer\nXK-17,{B}", ("query", "answer"), ("XK-17", B)),
        (f"question1,question2,label\n{A},{B},1\n{A},{C},0", None, (A, B, 1.0)),
        (f"text1,text2,score\n{A},{B},NA\n{A},{C},2", None, (A, B, None)),
        (f"{A},{B}", None, (A, B)),
        (f"{A},{B},{C}", None, (A, B, C)),
        (f"{A},{B},3", None, (A, B, 3.0)),
        (f"x,y,z\n{A},{B},{C}", ("z", "x"), (C, A)),
    ],
)
def test_a_table_is_read_by_its_names(text, columns, example, tmp_path):
    assert next(iter(kt.Corpus.from_pairs(table_of(tmp_path, text), columns))) == example


def test_a_record_may_list_its_negatives(tmp_path):
    table = save_records(tmp_path / "a.jsonl", ("negatives", "positive", "query"), [([C, A], B, A)])
    assert list(kt.Corpus.from_pairs(table)) == [(A, B, C, A)]


@pytest.mark.parametrize(
    ("header", "thirds", "columns", "message"),
    [
        ("premise,hypothesis,label", [0, 1, 2], None, "may be classes such as entailment"),
        ("premise,hypothesis,label", ["neutral", "entailment"], None, "neither a score nor"),
        ("anchor,positive,negative", [17, 4], None, "may be ids"),
        ("anchor,positive,negative", ["d17", "d4"], None, "neither a score nor"),
        ("anchor,positive,is_duplicate", [0, 1], None, r"\['is_duplicate'\] beside"),
        ("query,passage,is_selected", [0, 1], None, r"\['is_selected'\] beside"),
        ("question,answer,correct", [True, False], None, r"\['correct'\] beside"),
        ("question,answer,wrong_answer", [C], None, r"\['wrong_answer'\] beside"),
        ("query,positive,negatives", [f'"{[A, C]}"', []], None, "lists that are written as text"),
        ("query,positive,negatives", [np.array([A, C])], None, "lists that are written as text"),
        ("a,b,negative", [C], ("a", "negative", "b"), "would be learned as the match of 'a'"),
        ("text1,text2,verdict", ["no", "yes"], None, r"\['verdict'\] beside"),
        ("text1,text2,score", [1, 2, "high"], None, "line 4: 'score' is 'high', not a number"),
        ("a,b,c", [1, 2, "high"], "abc", "numbers, but also 'high'"),
        ("a,b,c", ["same", "other"] * 3, "abc", "which may be classes"),
        ("a,b,c", [1, 2], "acb", "'c' holds numbers"),
        ("a,b,distance", [0.1, 2], ("a", "b", "distance"), "higher where the texts are more alike"),
    ],
)
def test_a_third_column_in_doubt_is_refused(header, thirds, columns, message, tmp_path):
    table = table_of(tmp_path, "\n".join([header, *(f"{A},{B},{each}" for each in thirds)]))
    with pytest.raises(kt.InputError, match=message):
        list(kt.Corpus.from_pairs(table, columns and tuple(columns)))


def test_a_column_of_ids_is_not_taken_for_the_anchors(tmp_path):
    table = table_of(tmp_path, f"q1,{A},{B}\nq2,{B},{C}")
    with pytest.raises(kt.InputError, match="'1' holds ids"):
        list(kt.Corpus.from_pairs(table))
    assert list(kt.Corpus.from_pairs(table, (2, 3))) == [(A, B), (B, C)]


def test_no_held_out_anchor_is_trained_on_in_any_column(embedder, tmp_path):
    chance = random.Random(0)
    rows = [
        [f"{chance.choice('Qq')}uestion {n}." for n in chance.sample(range(300), 3)]
        for _ in range(900)
    ]
    table = save_records(tmp_path / "a.jsonl", ("anchor", "positive", "negative"), rows)
    plan = planned(embedder, task="embed", table=table)[1]
    held, kept = {row[0].lower() for row in plan.text.validation}, list(plan.text.corpora[0])
    assert len(held) > 20 and not held & {text.lower() for row in kept for text in row}
    assert len(kept) == sum(not held & {a.lower(), b.lower()} for a, b, _ in rows)
    valid = save_records(tmp_path / "b.jsonl", ("query", "answer"), [(rows[0][1], A), (B, C)])
    said = said_of_the_text(*planned(embedder, task="embed", table=table, valid_table=valid))
    assert "It has 1 of the 2 first texts" in said


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([(A, B, 1), (A, C, 1)], {}, "All pairs have the score 1"),
        ([(A, B), (C, B)], {}, "all share a text"),
        (MATCHES, {"batch_size": 4, "batch_tokens": 400}, "not both"),
        (MATCHES, {"label_smoothing": 0.1}, "no option of `task=embed`"),
        ([(a, A if "d" in a else B) for a in TEXTS], {"task": None}, "repeat as labels do"),
    ],
)
def test_what_cannot_be_learned_is_refused(rows, options, message, embedder, tmp_path):
    table = save_records(tmp_path / "a.jsonl", ("text1", "text2", "score")[: len(rows[0])], rows)
    with pytest.raises(kt.InputError, match=message):
        planned(embedder, table=table, **{"task": "embed"} | options)


def options_for(folder, name, rows=MATCHES, **options):
    keys = ("anchor", "positive", "score")[: len(rows[0])]
    table = save_records(folder / f"{name}.jsonl", keys, rows)
    files = {"init_from": folder / "ours", "table": table, "valid_table": table}
    return {"task": "embed", "output": folder / name} | files | QUICK | options


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora_rank": 4}])
def test_a_run_learns_and_goes_back_to_sentence_transformers(options, folder, tmp_path):
    config = kt.TrainingConfig(**options_for(folder, f"run{len(options)}", **options))
    ours = kt.train(config)
    scores = json.loads((config.output / "training.json").read_text())["validations"]
    assert scores["step 0"][0] + 0.1 < scores["step 30"][0]
    theirs = SentenceTransformer(str(kt.export_transformers(ours, tmp_path / "back")))
    assert_close(ours.embed(TEXTS, "query"), theirs.encode_query(TEXTS), 1e-4)


@pytest.mark.slow
def test_a_classifier_starts_an_embedder_that_learns_scores(folder, tmp_path):
    kt.Classifier.from_pretrained(folder / "bert", labels=["a", "b"]).save(tmp_path / "parent")
    options = options_for(folder, "scores", SCORED, init_from=tmp_path / "parent")
    ours, (first, second, scores) = (
        kt.train(kt.TrainingConfig(**options)),
        zip(*SCORED, strict=True),
    )
    assert ours.evaluate(first, scores, second).spearman > 0.9
    theirs = SentenceTransformer(str(kt.export_transformers(ours, tmp_path / "back")))
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS), 1e-4)


@pytest.mark.slow
@needs_tensorflow
def test_a_run_resumes_exactly_after_sigkill(folder):
    """Through the command, and so with lanes."""
    options = {"steps": 90, "checkpoint_every": 30, "batch_size": 8, "dropout": 0.1}
    killed, whole = (options_for(folder, name, **options) for name in ("killed", "whole"))
    with subprocess.Popen([*COMMAND, "train", *flags(killed)]) as process:
        while not any(killed["output"].glob("checkpoints/step-*.npz")) and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    last = "checkpoints/step-00000090.npz"
    assert not (killed["output"] / last).exists()
    assert "Resuming from step" in run([*COMMAND, "train", *flags(killed)]).stdout
    run([*COMMAND, "train", *flags(whole)])
    np.testing.assert_equal(*(dict(np.load(each["output"] / last)) for each in (killed, whole)))
