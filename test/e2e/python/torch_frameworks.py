"""The frameworks' adapters, each beside its framework in one process with the joined batch."""

import os
import signal

import monsoon.torch as served
import torch
from checks import HERE, is_first_time, main, signal_that, wait_for
from torch import nn
from torch.utils.data import DataLoader

RANK, WORKERS = served.rank(), served.workers()
IS_SYNC = os.environ["MONSOON_CONSISTENCY"] == "sync"


def die_once(is_due):
    if is_due and is_first_time("killed"):
        os.kill(os.getpid(), signal.SIGKILL)


def lose_rank_0(is_due, is_back):
    """Both come with a pass's first step. The others wait, or in async mode they might leave it no
    step, or end the job before its replacement has come."""
    if RANK and is_due:
        wait_for("back" if is_back else "killed")
    die_once(is_due)
    if not RANK and is_due:
        signal_that("back")


def trainer():
    """LoRA on a small GPT-2. Rank 0, which writes the checkpoints, is killed after the first,
    and in sync mode also just before it would write the third."""
    import peft
    import transformers
    from monsoon.transformers import Trainer

    def texts(count):
        starts = torch.arange(count)[:, None]
        tokens = (starts + torch.arange(12)) % 13
        labels = tokens.masked_fill(torch.arange(12) > 4 + starts % 7, -100)
        return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels)]

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            lose_rank_0(state.global_step > 5, state.global_step > 20)

        def on_evaluate(self, args, state, control, **_):
            if IS_SYNC and (RANK, state.global_step) == (0, 15) and is_first_time("killed unsaved"):
                os.kill(os.getpid(), signal.SIGKILL)

    def train(kind, folder, size, callbacks=()):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=13, n_positions=12, n_embd=16, n_layer=1, n_head=2, initializer_range=0.2
        )
        config.bos_token_id = config.eos_token_id = 0
        config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0
        lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)
        args = transformers.TrainingArguments(
            HERE / folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=0.02,
            adam_epsilon=1e-4,
            eval_strategy="steps",
            eval_steps=5,
            save_steps=5,
            logging_steps=3,
            load_best_model_at_end=True,
            disable_tqdm=False,  # only a main worker opens the bar, and all the later ones use it
            dataloader_pin_memory=False,
        )
        made = kind(model, args, None, texts(64), texts(9), callbacks=list(callbacks))
        before = made.evaluate()["eval_loss"]
        mean = made.train().training_loss
        logged = [each["loss"] for each in made.state.log_history if "loss" in each]
        assert min(logged) < mean < max(logged), (mean, logged)
        return made, before

    ours, before = train(Trainer, "ours", 2, [Watch()])
    steps = 16 if IS_SYNC else 32
    assert ours.state.global_step == steps and ours.optimizer.param_groups[0]["lr"] == 0
    tested = [each["step"] for each in ours.state.log_history if "eval_loss" in each]
    assert tested == [*range(5, steps, 5), steps], tested
    assert {f"checkpoint-{each}" for each in tested} == {x.name for x in (HERE / "ours").iterdir()}
    loss = ours.evaluate()["eval_loss"]
    assert loss < before and abs(loss - ours.state.best_metric) < 1e-6
    if IS_SYNC and RANK == 0:
        theirs, _ = train(transformers.Trainer, "theirs", 2 * WORKERS)
        torch.testing.assert_close(
            ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=1e-4
        )


def accelerator():
    from monsoon.accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    counts = nn.Linear(1, 44, bias=False)
    nn.init.zeros_(counts.weight)
    optimizer = torch.optim.SGD(counts.parameters(), 1, maximize=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    loaders = DataLoader(range(44), shuffle=True), DataLoader(range(9), 2)
    counts, optimizer, loader, held_out, scheduler = accelerator.prepare(
        counts, optimizer, *loaders, scheduler
    )
    assert (accelerator.num_processes, len(loader)) == (WORKERS, 44 // WORKERS)
    for epoch in range(3):
        counts.train()
        for ids in loader:
            die_once(epoch == 1)
            with accelerator.accumulate(counts):
                accelerator.backward(counts.weight[ids].sum())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        counts.eval()
        seen = []
        for ids in held_out:
            if epoch == 2 and RANK == 0 and seen and is_first_time("killed in evaluation"):
                os.kill(os.getpid(), signal.SIGKILL)
            with torch.no_grad():
                seen += accelerator.gather_for_metrics(ids).tolist()
        assert sorted(seen) == list(range(9)), seen
    accelerator.wait_for_everyone()
    assert counts.weight.flatten().tolist() == [3 / 2 / (WORKERS if IS_SYNC else 1)] * 44
    assert scheduler.scheduler.last_epoch == 66
    seen = torch.cat([accelerator.gather_for_metrics(ids) for ids in held_out])
    assert sorted(seen.tolist()) == list(range(9))
    accelerator.save_state(HERE / f"state {RANK}")
    assert (HERE / f"state {RANK}").exists() == accelerator.is_main_process


def strategy():
    import lightning
    from monsoon.lightning import MonsoonStrategy

    class Counter(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.counts = nn.Parameter(torch.zeros(44))

        def training_step(self, ids):
            lose_rank_0(self.current_epoch >= 2, self.current_epoch == 3)
            self.log("samples", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
            return -self.counts[ids].sum()

        def validation_step(self, ids):
            self.log("total", self.counts.sum())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1)
            halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            return [optimizer], [halving]

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        HERE / "saved", monitor="total", save_top_k=-1
    )
    fitter = lightning.Trainer(
        strategy=MonsoonStrategy(),
        max_epochs=4,
        accumulate_grad_batches=2,
        callbacks=saver,
        enable_progress_bar=False,
    )
    model = Counter()
    fitter.fit(model, DataLoader(range(44), shuffle=True), DataLoader(range(3)))
    share = 1 / 2 / (WORKERS if IS_SYNC else 1)
    assert model.counts.tolist() == [1.875 * share] * 44 and fitter.global_step == 88
    assert not IS_SYNC or fitter.callback_metrics["samples"] == 44
    for epoch in range(4):
        saved = torch.load(HERE / "saved" / f"epoch={epoch}-step={22 * (epoch + 1)}.ckpt")
        assert saved["state_dict"]["counts"].tolist() == [(2 - 0.5**epoch) * share] * 44
    assert len(list((HERE / "saved").iterdir())) == 4


main(globals())
