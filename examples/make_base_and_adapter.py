"""Writes llama-base/ and llama-lora/ with transformers and peft. Run it in the root of a clone."""

import string
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

RUN = "examples/llama-fsdp/checkpoint-3"
BASE = "examples/llama-base"
ADAPTER = "examples/llama-lora"


def character_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    tokens = ["<unk>", "<s>", "</s>", *f" {string.ascii_lowercase}{string.digits}.,:;!?'-()"]
    vocabulary = {token: number for number, token in enumerate(tokens[:size])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def main() -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(RUN)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(BASE)
    character_tokenizer(config.vocab_size).save_pretrained(BASE)

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(BASE), lora)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for tokens in torch.randint(config.vocab_size, (3, 4, 24)):
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(ADAPTER)
    Path(ADAPTER, "README.md").unlink()  # peft's empty model card


if __name__ == "__main__":
    main()
