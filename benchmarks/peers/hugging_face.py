"""The same models in Hugging Face Transformers on PyTorch, in batches of similar length."""

import torch
import transformers
from protocol import numbered_works, request_works, serve

BATCH_ROWS = 32


def translating(job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(job.name).eval()

    def translate_batch(lines):
        batch = tokenizer([job.prefix + line for line in lines], padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_beams=4, max_new_tokens=batch.input_ids.shape[1] + 50)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    def translate(lines):
        lines = sorted(lines, key=len)
        return [
            translate_batch(lines[n : n + BATCH_ROWS]) for n in range(0, len(lines), BATCH_ROWS)
        ]

    return request_works(job, translate)


def generating(job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.name)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.name, dtype="float32").eval()
    options = dict.fromkeys(("max_new_tokens", "min_new_tokens"), job.new_tokens)

    def generate(prompt):
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), **options, do_sample=False)
        return tokenizer.decode(ids[0])

    return numbered_works(job, generate)


def classifying(job):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        job.name, num_labels=job.labels
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, weight_decay=0.0, fused=True)

    def step(batch):
        ids, mask, labels = map(torch.tensor, batch)
        model(input_ids=ids, attention_mask=mask.long(), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return request_works(job, step)


serve(translating=translating, generating=generating, classifying=classifying)
