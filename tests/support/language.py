"""Tiny language models in folders, and tasks around them."""

import torch
from torch.utils.data import TensorDataset

import kubetrain as kt
from kubetrain import huggingface

VOCABULARY = 96
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_OWN = {
    "gpt2": {"n_embd": 32, "n_head": 4, "n_layer": 2, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _EXPERTS,
}


def save_model(folder, kind="llama", dtype=torch.float32, seed=0, **fields):
    """In several files, with a tokenizer of characters."""
    import tokenizers
    import transformers

    sizes = {} if kind == "gpt2" else _LLAMA | {"num_hidden_layers": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        kind, **tokens | sizes | _OWN.get(kind, {}) | fields, initializer_range=0.1
    )
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder, max_shard_size="40KB")
    names = ["<s>", "</s>", "\n", *map(chr, range(32, 125))]
    characters = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: at for at, each in enumerate(names)}, [], unk_token="?")
    )
    characters.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return str(folder)


def texts(count=24, length=11):
    """Tokens, and masks with padding at either end."""
    generator = torch.Generator().manual_seed(1)
    kept = torch.randint(4, length + 1, (count, 1), generator=generator)
    masks = (torch.arange(length) < kept).long()
    masks[::3] = masks[::3].flip(1)
    return torch.randint(2, VOCABULARY, (count, length), generator=generator), masks


class Tuned(kt.Task):
    def __init__(self, folder: str, lora: int = 0, deferred: bool = True, adam: bool = False):
        super().__init__()
        from transformers import AutoModelForCausalLM as kind

        load = (
            huggingface.pretrained if deferred else lambda kind, *args, **kwargs: kind.from_pretrained(*args, **kwargs)
        )
        self.model, self.adam = load(kind, folder, dtype=torch.float32), adam
        if lora:
            import peft

            targets = "all-linear" if self.model.config.model_type != "mixtral" else ["q_proj", "o_proj"]
            is_transposed = self.model.config.model_type == "gpt2"
            config = peft.LoraConfig(r=lora, target_modules=targets, fan_in_fan_out=is_transposed)
            self.model = peft.get_peft_model(self.model, config)

    def train_data(self):
        return TensorDataset(*texts())

    def val_data(self):
        return TensorDataset(*texts(5))

    def loss_weight(self, batch):
        return (batch[1][:, 1:] * batch[1][:, :-1]).sum()

    def compute_loss(self, batch):
        tokens, mask = batch
        labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
        return self.model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    def make_optimizer(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        return torch.optim.AdamW(trained, 0.01) if self.adam else torch.optim.SGD(trained, 0.1, momentum=0.9)


SETTINGS = {"batch_size": 8, "micro_batch_size": 2, "iterations": 4, "epochs": None, "shuffle": False}
SETTINGS |= {"gradient_clip": {"value": 0.5}}


def by_plain_torch(folder, lora=0):
    """The weights and the validation loss after a run with `SETTINGS`, from a model that was loaded whole."""
    torch.manual_seed(0)
    task = Tuned(folder, lora, deferred=False).train()
    optimizer, (tokens, masks) = task.make_optimizer(), texts()
    for start in (0, 8, 16, 0):
        optimizer.zero_grad()
        task.compute_loss((tokens[start : start + 8], masks[start : start + 8])).backward()
        torch.nn.utils.clip_grad_norm_(task.parameters(), 0.5)
        optimizer.step()
    return {name: each.detach() for name, each in task.state_dict().items()}, task.compute_loss(texts(5)).item()


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=texts(3)[0]).logits
