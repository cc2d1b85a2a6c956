"Other trainers on a workload, each with its own progress display, AdamW, a one-cycle rate and a validation per epoch."

import tempfile

import torch
from torch.utils.data import DataLoader


def recipe(model, work):
    optimizer = torch.optim.AdamW(model.parameters(), work.lr, (0.9, 0.95), weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, work.lr, work.steps, final_div_factor=25)


def loaders(work):
    return DataLoader(work.train, work.bs, shuffle=True), DataLoader(work.val, work.bs)


def lightning(work, data=None, callbacks=()):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.new_model()

        def training_step(self, batch):
            return self.model(*batch)[1]

        def validation_step(self, batch):
            logits, loss = self.model(*batch)
            scores = {"val_loss": loss, "val_acc": (logits.argmax(-1) == batch[1]).float().mean()}
            self.log_dict(scores, batch_size=len(logits))

        def configure_optimizers(self):
            optimizer, schedule = recipe(self, work)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(max_epochs=work.epochs, accelerator="cpu", default_root_dir=folder, callbacks=[*callbacks])
        trainer.fit(Module(), *(data or loaders(work)))


def hugging_face(work):
    from transformers import Trainer, TrainingArguments

    class Wrapped(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = work.new_model()

        def forward(self, x, labels):
            logits, loss = self.model(x, labels)
            return {"loss": loss, "logits": logits}

    def collate(samples):
        return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples)))

    with tempfile.TemporaryDirectory() as folder:
        sizes = {"per_device_train_batch_size": work.bs, "per_device_eval_batch_size": work.bs}
        when = {"num_train_epochs": work.epochs, "eval_strategy": "epoch", "save_strategy": "epoch"}
        arguments = TrainingArguments(folder, **sizes, **when, use_cpu=True, max_grad_norm=0, report_to="none")
        model = Wrapped()
        Trainer(model, arguments, collate, work.train, work.val, optimizers=recipe(model, work)).train()


def ignite(work):
    from ignite.engine import Engine, Events
    from ignite.handlers import ProgressBar
    from ignite.metrics import Average

    model, (train, val) = work.new_model(), loaders(work)
    optimizer, schedule = recipe(model, work)

    def step(engine, batch):
        model.train()
        optimizer.zero_grad()
        loss = model(*batch)[1]
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.item()

    trainer, evaluator = Engine(step), Engine(torch.no_grad()(lambda engine, batch: model.eval()(*batch)[1]))
    Average().attach(evaluator, "loss")
    ProgressBar().attach(trainer)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    trainer.run(train, max_epochs=work.epochs)


def fastai(work):
    import fastai.callback.all  # noqa: F401
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner

    data = DataLoaders.from_dsets(work.train, work.val, bs=work.bs, num_workers=0, device="cpu")
    learner = Learner(data, work.new_model().layers, loss_func=torch.nn.CrossEntropyLoss())
    learner.fit_one_cycle(work.epochs, work.lr, wd=0.1)


RUNNERS = {"Lightning": lightning, "Hugging Face Trainer": hugging_face, "Ignite": ignite, "fastai": fastai}
