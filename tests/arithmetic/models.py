"""Small models, and adapters for them whose every weight has moved."""

import copy

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# Every linear layer of such a model is whole blocks of FP8.
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}


def build(model_type="llama", seed=0, auto=AutoModelForCausalLM, **settings):
    torch.manual_seed(seed)
    model = auto.from_config(AutoConfig.for_model(model_type, **SIZES | settings))
    return shaken(model)


def shaken(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def adapted(base, **fields):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | fields)
    return shaken(peft.get_peft_model(copy.deepcopy(base), config))


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(3, 15).view(2, 6)).logits
