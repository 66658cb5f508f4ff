import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

# isort: split
from common import BATCH_SIZE, FOLDER, GPT, SAVES, TOKENS, note


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = GPT()

    def training_step(self, batch):
        self.log("train_loss", loss := self.model(batch))
        return loss

    def on_train_batch_end(self, *_):
        note(self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


saving = [ModelCheckpoint(FOLDER, every_n_train_steps=100, save_last=True)] if SAVES else []
trainer = L.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, callbacks=saving, logger=False)
last = FOLDER / "last.ckpt"
loader = torch.utils.data.DataLoader(TOKENS, BATCH_SIZE, shuffle=True)
trainer.fit(Module(), loader, ckpt_path=last if last.exists() else None)
