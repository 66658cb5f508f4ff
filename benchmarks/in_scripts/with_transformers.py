from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

# isort: split
from common import BATCH_SIZE, CONTEXT, FOLDER, HEADS, LAYERS, SAVES, TOKENS, WIDTH, WORDS, note


class Notes(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        note(state.global_step)


dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
config = GPT2Config(vocab_size=WORDS, n_positions=CONTEXT, n_embd=WIDTH, n_layer=LAYERS, n_head=HEADS, **dropout)
saving = {"save_steps": 100} if SAVES else {"save_strategy": "no"}
arguments = TrainingArguments(FOLDER, per_device_train_batch_size=BATCH_SIZE, use_cpu=True, **saving)
data = [{"input_ids": each, "labels": each} for each in TOKENS]
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=[Notes()])
trainer.train(resume_from_checkpoint=any(FOLDER.glob("checkpoint-*")))
