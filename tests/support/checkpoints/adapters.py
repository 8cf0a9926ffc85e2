"""Random LoRA adapters, made and saved by PEFT."""

import peft
import torch

from support.checkpoints.oracle import Oracle


def add_adapter(model, out, seed=0, **options):
    """Changes the model in place, and saves the adapter."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    adapted = peft.get_peft_model(model, config)
    generator = torch.manual_seed(seed)
    with torch.no_grad():
        for name, values in adapted.named_parameters():
            if "lora_" in name:
                spread = values.shape[1] ** -0.5 if "lora_A" in name else 0.05
                values.normal_(0, spread, generator=generator)
    adapted.save_pretrained(out)


def adapted_oracle(base, out, seed=0, **options):
    oracle = Oracle(base)
    add_adapter(oracle.model, out, seed, **options)
    return oracle
