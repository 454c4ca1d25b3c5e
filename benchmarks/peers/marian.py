"""Hugging Face's Marian with random weights, held to the same output length as the others."""

import sentencepiece
import torch
from protocol import serve, translation_works
from transformers import MarianConfig, MarianMTModel


def decoding(job):
    sizes = {"layers": "num_layers", "attention_heads": "num_heads", "ffn_dim": "intermediate_dim"}
    config = MarianConfig(
        vocab_size=job.shape["vocabulary_size"],
        d_model=job.shape["hidden_dim"],
        activation_function="relu",
        pad_token_id=0,
        decoder_start_token_id=2,
        eos_token_id=3,
        forced_eos_token_id=3,
        **{
            f"{side}_{name}": job.shape[ours]
            for side in ("encoder", "decoder")
            for name, ours in sizes.items()
        },
    )
    model = MarianMTModel(config).eval()
    pieces = sentencepiece.SentencePieceProcessor(f"{job.folder}/model/tokenizer.model")

    @torch.inference_mode()
    def translate(lines):
        ids = torch.tensor(pieces.encode(lines, add_eos=True))
        length = {"min_new_tokens": job.output_tokens - 1, "max_new_tokens": job.output_tokens}
        found = model.generate(ids, attention_mask=ids > 0, num_beams=4, **length)
        return pieces.decode(found.tolist())

    return translation_works(job, translate)


serve(decoding=decoding)
