"""Runs the tasks beside the engines that people pick for speed, in turns, with no variables set.

    python benchmarks/engines.py embedding --text news.en.gz

It needs the `dev` extra. `--against FOLDER` adds our contestants from another checkout.
"""

import argparse
import dataclasses
import gzip
import json
import re
import tempfile
from pathlib import Path

from compare import checkout
from turns import Contestant, race

import keras_transformer as kt

MINILM, SMOLLM2 = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
# Each run of a work puts its own number here. Nothing that follows has then been read before.
RUN = "<run>"
TOPICS = ["Japan", "Brazil", "Egypt", "Canada", "Italy", "India", "Kenya", "Norway"]
QUESTIONS = [
    "What is the capital of {}?",
    "Which language do people speak in {}?",
    "Is {} in Europe?",
    "Name the currency of {}.",
    "In one sentence, what is the weather like in {}?",
    "My sister moves to {} next month. What should she pack?",
    "Translate into French: I would like to visit {}.",
    "Tell me about the food of {}.",
]


def embedding(options: argparse.Namespace, scratch: Path) -> None:
    embedder, lines = kt.Embedder.from_pretrained(MINILM), lines_of(options.text)
    embedder.save(scratch / "model")
    kt.export_saved_model(embedder, scratch / "saved_model")
    for kind in ("float32", "int8"):
        kt.export_ctranslate2(embedder, scratch / kind, quantization=kind)
    requests = {
        "first": [lines[:1]],
        "A file": [lines],
        "Requests of 32": [lines[start : start + 32] for start in range(0, 256, 32)],
        "One text": [[line] for line in lines[:100]],
    }
    contestants = [
        Contestant("`Embedder`", "tasks.py", ours=True),
        Contestant("Its SavedModel", "saved_model.py"),
        Contestant("ONNX Runtime", "onnx_runtime.py", environment={"HF_HUB_OFFLINE": "0"}),
        Contestant("`embed` on CTranslate2", "our_ctranslate2.py", {"export": "float32"}),
        Contestant("The same in int8", "our_ctranslate2.py", {"export": "int8"}),
    ]
    print("Texts a second:")
    counts = {name: sum(map(len, each)) for name, each in requests.items()}
    run(contestants, "embedding", requests, counts, options, scratch)


def generating(options: argparse.Namespace, scratch: Path) -> None:
    name, lines = options.model or SMOLLM2, lines_of(options.text)
    # With no end token, all write the same number of tokens.
    save_generator(name, scratch, end_token_ids=[], max_new_tokens=NEW_TOKENS)
    passage = " ".join(lines[20:25])
    requests = {
        "first": ["A"],
        "New text": [
            "Why is the sky blue? The answer is",
            "Dear Anna,\n\nThank you for your letter.",
        ],
        "Repeated text": [f"{RUN}. Original: {passage}\n\nCopy: {' '.join(passage.split()[:4])}"],
    }
    contestants = [
        Contestant("`Generator`", "tasks.py", {"draft": None}, ours=True),
        Contestant('With `draft="none"`', "tasks.py", {"draft": "none"}),
        Contestant("CTranslate2", "ctranslate2_engine.py", {"new_tokens": NEW_TOKENS}),
        Contestant("Transformers", "hugging_face.py", {"name": name, "new_tokens": NEW_TOKENS}),
    ]
    print("New tokens a second, with the time to read the prompt:")
    counts = {name: NEW_TOKENS * len(prompts) for name, prompts in requests.items()}
    run(contestants, "generating", requests, counts, options, scratch)


def sharing(options: argparse.Namespace, scratch: Path) -> None:
    """16 prompts begin with the same worked examples. CTranslate2 is told which part that is."""
    lines = lines_of(options.text)
    generator = save_generator(
        options.model or SMOLLM2, scratch, end_token_ids=[], max_new_tokens=8
    )
    examples = "".join(f"News: {a}\nFirst words: {' '.join(a.split()[:3])}\n\n" for a in lines[:20])
    shared = generator.tokenizer.library.decode(generator.tokenizer.encode([examples])[0][:258])
    endings = [f"\nNews: {' '.join(a.split()[:28])}\nFirst words:" for a in lines[20:36]]
    requests = {
        "first": [["A", "B", "C"]],
        "A new beginning": [[f"{RUN}. {shared}{each}" for each in endings]],
        "A kept beginning": [[f"0. {shared}{each}" for each in endings]],
    }
    run_batches(requests, {16: False, 8: True}, options, scratch)


def answering(options: argparse.Namespace, scratch: Path) -> None:
    """64 questions go through the chat template. Each answer ends by itself, or at 40 tokens."""
    generator = save_generator(options.model or SMOLLM2, scratch, max_new_tokens=40)
    questions = [question.format(topic) for topic in TOPICS for question in QUESTIONS]
    prompts = [generator.chat_template.render([{"role": "user", "content": a}]) for a in questions]
    requests = {"first": [["A", "B", "C"]], "64 questions": [prompts]}
    run_batches(requests, {64: False}, options, scratch)


def save_generator(name: str, scratch: Path, **arguments: object) -> kt.Generator:
    imported = kt.Generator.from_pretrained(name)
    arguments = {"end_token_ids": imported.end_token_ids} | arguments
    generator = kt.Generator(imported.model, imported.tokenizer, **arguments)
    generator.save(scratch / "model")
    kt.export_ctranslate2(generator, scratch / "ctranslate2")
    return generator


def run_batches(
    requests: dict[str, list], batches: dict[int, bool], options: argparse.Namespace, scratch: Path
) -> None:
    """`batches` has CTranslate2's fastest batch sizes, and whether each core takes its own."""
    contestants = [Contestant("`Generator`", "tasks.py", ours=True)]
    for rows, split in batches.items():
        name = f"CTranslate2 with `static_prompt`, {rows} rows a {'core' if split else 'batch'}"
        settings = {"rows": rows, "batch_a_core": split}
        contestants.append(Contestant(name, "ctranslate2_engine.py", settings))
    print("Prompts a second:")
    counts = {name: sum(map(len, each)) for name, each in requests.items()}
    run(contestants, "batching", requests, counts, options, scratch)


def translating(options: argparse.Namespace, scratch: Path) -> None:
    name, prefix = options.model or "google-t5/t5-small", "translate English to German: "
    plain = {"split_sentences": False, "protect": False}
    translator = kt.Translator.from_pretrained(name, prefix=prefix, **plain)
    translator.save(scratch / "model")
    kt.export_ctranslate2(translator, scratch / "ctranslate2")
    lines = lines_of(options.text)
    requests = {"first": [lines[:1]], "A file": [lines[:64]]}
    requests["One sentence"] = [[line] for line in lines[:6]]
    contestants = [
        Contestant("`Translator`", "tasks.py", ours=True),
        *(
            Contestant(name, "ctranslate2_engine.py", {"batch_a_core": split, "prefix": prefix})
            for name, split in (("CTranslate2", False), ("CTranslate2, a batch a core", True))
        ),
        Contestant("Transformers", "hugging_face.py", {"name": name, "prefix": prefix}),
    ]
    print("Lines a second, with 4 beams:")
    counts = {name: sum(map(len, each)) for name, each in requests.items()}
    run(contestants, "translating", requests, counts, options, scratch)


def classifying(options: argparse.Namespace, scratch: Path) -> None:
    """Both train on the same batches of like lengths, ours with the settings that `train` makes."""
    examples = list(kt.Corpus.from_labels(options.text))
    classifier = kt.Classifier.from_pretrained(MINILM, labels=sorted({b for _, b in examples}))
    classifier.save(scratch / "model")
    steps = [
        [inputs["token_ids"].tolist(), inputs["padding_mask"].tolist(), labels.tolist()]
        for inputs, labels, *_ in classifier.dataset(
            examples, batch_tokens=512, steps=20
        ).as_numpy_iterator()
    ]
    requests = {"first": steps[:1], "Training": steps}
    peer = {"name": MINILM, "labels": len(classifier.labels)}
    tuned = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": "1"}
    contestants = [
        Contestant("Ours", "tasks.py", {}, tuned, ours=True),
        Contestant("Transformers", "hugging_face.py", peer),
    ]
    print("Texts a second:")
    counts = {name: sum(len(step[2]) for step in each) for name, each in requests.items()}
    run(contestants, "classifying", requests, counts, options, scratch)


def lines_of(path: Path) -> list[str]:
    return gzip.decompress(path.read_bytes()).decode().splitlines()


def run(
    contestants: list[Contestant],
    kind: str,
    requests: dict[str, list],
    counts: dict[str, int],
    options: argparse.Namespace,
    scratch: Path,
) -> None:
    (scratch / "requests").write_text(json.dumps(requests))
    contestants = [each for each in contestants if each.ours or re.search(options.rows, each.name)]
    if options.against:
        earlier = contestants[0].environment | {"PYTHONPATH": str(options.against)}
        changes = {"name": f"In {options.against}", "environment": earlier, "ours": False}
        contestants.append(dataclasses.replace(contestants[0], **changes))
    del counts["first"]
    race(contestants, {"kind": kind, "folder": str(scratch)}, counts, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    tables = ["embedding", "generating", "sharing", "answering", "translating", "classifying"]
    parser.add_argument("table", choices=tables)
    parser.add_argument("--text", type=Path, required=True, help="gzipped lines, or a table")
    parser.add_argument("--model", help="another checkpoint, to generate or to translate")
    parser.add_argument("--rows", default="", help="a regular expression: who runs beside the task")
    parser.add_argument("--against", type=checkout)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        globals()[arguments.table](arguments, Path(folder))
