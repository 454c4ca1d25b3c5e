"""Times SmolLM2's SavedModel on prompts that share a beginning, with no variables set.

    python benchmarks/served_prompts.py --text news.en.gz --against ../earlier-checkout

Each checkout exports the model itself. With `--exports FOLDER`, a later run uses those again.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import checkout
from engines import SMOLLM2, lines_of
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from turns import HERE, Contestant, race

SHARED_TOKENS, ROWS, NEW_TOKENS = 263, 16, 8
# With no end token, all write the same number of tokens.
EXPORT = f"""
import sys
import keras_transformer as kt

imported = kt.Generator.from_pretrained("{SMOLLM2}")
options = {{"end_token_ids": [], "max_new_tokens": {NEW_TOKENS}}}
kt.export_saved_model(kt.Generator(imported.model, imported.tokenizer, **options), sys.argv[1])
"""


def prompts_of(lines: list[str]) -> list[str]:
    """Worked examples, and then a case of each prompt's own."""
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    examples = "".join(f"News: {a}\nFirst words: {' '.join(a.split()[:3])}\n\n" for a in lines[:20])
    opening = tokenizer.encode("\nNews:").ids
    shared = tokenizer.decode(
        tokenizer.encode(examples).ids[: SHARED_TOKENS - len(opening)] + opening
    )
    return [f"{shared} {' '.join(a.split()[:28])}\nFirst words:" for a in lines[20 : 20 + ROWS]]


def exported(source: Path, folder: Path) -> dict[str, str]:
    if not (folder / "1").exists():
        subprocess.run([sys.executable, "-c", EXPORT, folder.resolve()], cwd=source, check=True)
    return {"export": str(folder / "1")}


def main(options: argparse.Namespace, scratch: Path) -> None:
    lines, exports = lines_of(options.text), options.exports or scratch
    requests = {
        "first": [["A"]],
        "A shared beginning": [prompts_of(lines)],
        "Short prompts": [[" ".join(line.split()[:8]) for line in lines[:ROWS]]],
        "One prompt": [[line] for line in lines[:2]],
    }
    (scratch / "requests").write_text(json.dumps(requests))
    ours = exported(HERE.parent, exports / "ours")
    contestants = [Contestant("Our SavedModel", "served_generator.py", ours, ours=True)]
    if options.against:
        theirs = exported(options.against, exports / "against")
        contestants.append(Contestant(f"That of {options.against}", "served_generator.py", theirs))
    print(f"Prompts a second, with {NEW_TOKENS} new tokens each:")
    counts = {name: sum(map(len, each)) for name, each in requests.items() if name != "first"}
    job = {"kind": "generating", "folder": str(scratch), "new_tokens": NEW_TOKENS}
    race(contestants, job, counts, options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="gzipped lines")
    parser.add_argument("--against", type=checkout)
    parser.add_argument("--exports", type=Path, help="a folder that keeps ours/ and against/")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
