"""PEFT's LoRA on Transformers, with the fused optimizer that its `Trainer` takes."""

import peft
import torch
import transformers
from lora_protocol import lora_works
from protocol import serve


def training(job):
    base = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)

    def adapt():
        config = peft.LoraConfig(r=job.rank, lora_alpha=job.rank, target_modules="all-linear")
        model = peft.get_peft_model(base, config).train()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(trained, 1e-4, weight_decay=0.0, fused=True)

        def step(inputs, targets):
            inputs, targets = torch.tensor(inputs).long(), torch.tensor(targets).long()
            loss = model(inputs, labels=inputs, shift_labels=targets, use_cache=False).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return sum(weight.numel() for weight in trained), step

    return lora_works(job, adapt)


serve(training=training)
