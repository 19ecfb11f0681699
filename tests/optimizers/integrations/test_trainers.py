"""The AveragedWeights callbacks, in the real trainers."""

import copy
import pickle

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from optimizers import FOAM, SFNorMuon, route
from optimizers.integrations import lightning as lightning_integration
from optimizers.integrations import transformers as transformers_integration
from tests.optimizers.helpers import (
    assert_equal,
    read_python_blocks,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
INPUTS = torch.randn(32, 4, generator=torch.Generator().manual_seed(0)) + 1
EXAMPLES = [{"inputs": row, "labels": row[:2].sin()} for row in INPUTS]


class Net(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.norm, self.frozen = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.BatchNorm1d(8)
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(8, 2)

    def forward(self, inputs, labels):
        outputs = self.head(self.dropout(self.frozen(self.norm(self.hidden(inputs))).tanh()))
        return {"loss": (outputs - labels).square().mean()}


def build_optimizer(model):
    return SFNorMuon(model, lr=0.1)


def assert_is_x(weights, optimizer_state):
    """x follows from the saved y and z, and BatchNorm's mean from x."""
    state = optimizer_state["state"][0]
    torch.testing.assert_close(weights["hidden.weight"], (state["y"] - 0.1 * state["z"]) / 0.9)
    assert not torch.allclose(weights["hidden.weight"], state["y"], atol=1e-4)
    mean = INPUTS.mean(dim=0) @ weights["hidden.weight"].T + weights["hidden.bias"]
    torch.testing.assert_close(weights["norm.running_mean"], mean)


def compute_loss(weights):
    (model := Net().eval()).load_state_dict(weights)
    return model(INPUTS, INPUTS[:, :2].sin())["loss"].item()


def build_transformers_trainer(
    output_directory, model=None, optimizer=build_optimizer, trainer_kwargs=None, **overrides
):
    arguments = {"max_steps": 10, "per_device_train_batch_size": 8, "save_steps": 3, "eval_strategy": "steps"}
    arguments |= {"eval_steps": 2, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    model = model or Net()
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(output_directory), **arguments | overrides),
        train_dataset=EXAMPLES,
        eval_dataset=EXAMPLES,
        callbacks=[transformers_integration.AveragedWeights()],
        **trainer_kwargs or {"optimizers": (optimizer(model), None)},
    )


@pytest.mark.slow
def test_transformers_scores_saves_and_ends_at_x_and_resumes_exactly(tmp_path):
    (trainer := build_transformers_trainer(tmp_path / "uninterrupted")).train()
    logged = {row["step"]: row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row}
    for step in (3, 6, 9, 10):
        directory = tmp_path / "uninterrupted" / f"checkpoint-{step}"
        assert_is_x(weights := load_file(directory / "model.safetensors"), torch.load(directory / "optimizer.pt"))
        assert step % 2 or compute_loss(weights) == pytest.approx(logged[step])
    assert_equal(trainer.model.state_dict(), weights)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.1 and trainer.args.lr_scheduler_type == "linear"

    (resumed := build_transformers_trainer(tmp_path / "resumed")).train(
        str(tmp_path / "uninterrupted" / "checkpoint-3")
    )
    assert_equal(resumed.model.state_dict(), weights)


@pytest.mark.slow
def test_transformers_training_is_independent_of_evaluation_frequency(tmp_path):
    """With no dropout, since the Trainer's own evaluation draws from the random generator."""
    (with_evaluation := build_transformers_trainer(tmp_path, Net(dropout=0))).train()
    (
        without_evaluation := build_transformers_trainer(
            tmp_path, Net(dropout=0), eval_strategy="no", save_strategy="no"
        )
    ).train()
    assert_equal(without_evaluation.model.state_dict(), with_evaluation.model.state_dict())


class InterruptedNet(Net):
    """Receives Ctrl-C in the forward pass of step 6."""

    forward_count = 0

    def forward(self, inputs, labels):
        self.forward_count += self.training
        result = super().forward(inputs, labels)
        if self.training:
            pickle.dumps([self.state_dict(), self._state_dict_pre_hooks])  # neither may swap in x
            if self.forward_count == 6:
                raise KeyboardInterrupt
        return result


def train_until_interrupt(output_directory):
    trainer = build_transformers_trainer(output_directory, InterruptedNet(), eval_strategy="no", save_strategy="no")
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer


def test_transformers_saves_x_after_ctrl_c(tmp_path):
    trainer = train_until_interrupt(tmp_path)
    copy.deepcopy(trainer.model).state_dict()
    assert trainer.optimizer.optimizer.training
    trainer.save_model(tmp_path / "saved")
    (expected := build_transformers_trainer(tmp_path, max_steps=5, eval_strategy="no", save_strategy="no")).train()
    assert_is_x(weights := load_file(tmp_path / "saved" / "model.safetensors"), trainer.optimizer.state_dict())
    assert_equal(weights["head.weight"], expected.model.head.weight)


def test_transformers_saves_weights_loaded_after_ctrl_c_unchanged(tmp_path):
    trainer = train_until_interrupt(tmp_path)
    trainer.model.load_state_dict(Net().state_dict())
    trainer.save_model(tmp_path / "saved")
    assert_equal(load_file(tmp_path / "saved" / "model.safetensors"), Net().state_dict())


def test_transformers_resumes_bfloat16_weights_exactly(tmp_path):
    def build_trainer(name):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
        trainer = build_transformers_trainer(
            tmp_path / name, transformers.GPT2LMHeadModel(config).bfloat16(), max_steps=5
        )
        rows = torch.arange(128).remainder(13).view(-1, 4)
        trainer.train_dataset = trainer.eval_dataset = [{"input_ids": row, "labels": row} for row in rows]
        return trainer

    (unbroken := build_trainer("unbroken")).train()
    (resumed := build_trainer("resumed")).train(str(tmp_path / "unbroken" / "checkpoint-3"))
    assert_equal(resumed.model.state_dict(), unbroken.model.state_dict())


def test_transformers_keeps_the_best_model(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}  # an early one
    (trainer := build_transformers_trainer(tmp_path, save_steps=2, **best)).train()
    assert trainer.state.best_global_step < 10
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)
    trainer.optimizer.train()
    assert compute_loss(trainer.model.state_dict()) == pytest.approx(trainer.state.best_metric)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scheduler_type": "cosine"}, 'set lr_scheduler_type="constant"'),
        ({"warmup_steps": 2, "optimizer": lambda model: SFNorMuon(model, warmup_steps=2)}, "only one"),
        (
            {"trainer_kwargs": {"optimizer_cls_and_kwargs": (FOAM, {})}},
            r"treats head\.weight .*optimizers=\(FOAM\(model\), None\)",
        ),
    ],
)
def test_transformers_rejects_incompatible_settings(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        build_transformers_trainer(tmp_path, **options).train()


def test_transformers_keeps_the_lr_decay_of_a_scheduled_optimizer(tmp_path):
    trainer_kwargs = {"optimizer_cls_and_kwargs": (FOAM, {"params": route(model := Net())})}
    (trainer := build_transformers_trainer(tmp_path, model, trainer_kwargs=trainer_kwargs)).train()
    assert trainer.optimizer.param_groups[0]["lr"] == 0


class LightningNet(Net, lightning.LightningModule):
    def __init__(self):
        super().__init__(dropout=0)  # Lightning does not save the random generators
        self.frozen.eval()

    def training_step(self, batch, index):
        pickle.dumps([self.state_dict(), self._state_dict_pre_hooks])  # neither may disturb training
        return self(**batch)["loss"]

    def validation_step(self, batch, index):
        self.log("loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return build_optimizer(self)


def fit_lightning(*callbacks, validate=True, resume=None, build_callback=lightning_integration.AveragedWeights):
    disabled_outputs = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    callbacks = [*callbacks, build_callback()]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=callbacks,
        enable_checkpointing=len(callbacks) > 1,
        **disabled_outputs,
    )
    loader = DataLoader(EXAMPLES, 8)
    trainer.fit(model := LightningNet(), loader, loader if validate else None, ckpt_path=resume)
    return trainer, copy.deepcopy(model.state_dict())


def test_lightning_validates_saves_and_ends_at_x_and_resumes_exactly(tmp_path):
    by_step = ModelCheckpoint(tmp_path / "steps", "{step}", every_n_train_steps=3, save_top_k=-1)
    by_epoch = ModelCheckpoint(tmp_path / "epochs", "{step}", save_top_k=-1)
    best = ModelCheckpoint(tmp_path / "best", monitor="loss", mode="max", save_weights_only=True)
    trainer, final = fit_lightning(by_step, by_epoch, best)
    for path in [tmp_path / "steps" / "step=3.ckpt", tmp_path / "epochs" / "step=12.ckpt"]:
        saved = torch.load(path)
        assert_is_x(saved["state_dict"], saved["optimizer_states"][0])
    assert_equal(final, saved["state_dict"])
    assert not final["frozen.running_mean"].any()
    assert compute_loss(final) == pytest.approx(trainer.callback_metrics["loss"].item())
    assert compute_loss(torch.load(best.best_model_path)["state_dict"]) == pytest.approx(best.best_model_score.item())

    assert_equal(fit_lightning(resume=tmp_path / "epochs" / "step=4.ckpt")[1], final)
    weights_only = ModelCheckpoint(
        tmp_path / "weights_only", "{step}", every_n_train_steps=3, save_top_k=-1, save_weights_only=True
    )
    assert_equal(fit_lightning(weights_only, validate=False)[1], final)
    weights = [
        torch.load(tmp_path / directory / "step=3.ckpt")["state_dict"] for directory in ("weights_only", "steps")
    ]
    assert_equal(*weights)


def test_lightning_takes_the_users_batches_and_forward():
    callback = lightning_integration.AveragedWeights([INPUTS + 5], forward=lambda module, batch: module(batch, 0))
    weights = fit_lightning(build_callback=lambda: callback)[1]
    mean = (INPUTS + 5).mean(dim=0) @ weights["hidden.weight"].T + weights["hidden.bias"]
    torch.testing.assert_close(weights["norm.running_mean"], mean)


def find_guide_example(substring):
    return next(block for block in read_python_blocks("own-loop.md") if substring in block)


@pytest.mark.slow
def test_the_guides_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(find_guide_example("integrations.transformers"), scope := {})
    reloaded_trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained("out/final"), scope["arguments"], eval_dataset=scope["data"]
    )
    logged = [row["eval_loss"] for row in scope["trainer"].state.log_history if "eval_loss" in row]
    assert reloaded_trainer.evaluate()["eval_loss"] == logged[-1] < logged[0]
    exec(find_guide_example("integrations.lightning"), scope := {"__name__": "guide"})
    assert scope["trainer"].callback_metrics["val_loss"] < 0.05
