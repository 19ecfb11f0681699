"""One training step, and all the state that the next step depends on."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optimizers.engine.shards import to_full_tensor, to_local
from optimizers.numerics.torch_private import foreach_lerp_
from optimizers.scaling import add_saved_multipliers
from runner.data.pytree import map_tensors, slice_batch
from runner.errors import UserError
from runner.runs.records import MetricsRecord, Progress
from runner.system.batch_partition import split_micro_batches
from runner.system.timers import Timer, exclude_compile_time
from runner.train.batches import MicroBatch, get_batch_weight, move_batch
from runner.train.capture import CapturedPasses, find_capture_obstacle
from runner.train.experiment import Experiment
from runner.train.flops import count_flops_per_example, get_peak_flops
from runner.train.optimizer_adapter import preserve_tensors
from runner.train.schedules import compute_decay_factor, compute_warmup_factor
from runner.train.sharding import check_used_params, gather_to_rank0, shard_like


class Trainer:
    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.model, self.params = experiment.model, experiment.trainable_params
        self.optimizer: Any = experiment.optimizer
        self.optimizer_adapter = experiment.optimizer_adapter
        self.config, self.hardware, self.world = experiment.config, experiment.hardware, experiment.world
        self.example_indices = self.world.get_rank_slice(self.config.train.batch_size)  # within each global batch

        self.flops_per_example = count_flops_per_example(experiment) if self.config.train.steps else None
        self.peak_flops = get_peak_flops(self.hardware)
        self.launch_step, self.launch_seconds = 0, 0.0  # earlier steps may have run on other hardware

        self.step = 0
        self.ema_start_step = self.loss_start_step = 0  # a continued run may restart either average
        self.ema = [p.detach().clone() for p in self.params] if self.config.train.ema else []
        self.timers = [Timer(self.hardware.on_gpu) for _ in range(4)]
        self.train_timer, self.optimizer_timer, self.data_timer, self.eval_timer = self.timers
        # These two stay on the device until a step is logged, which avoids a synchronisation.
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=self.hardware.device)
        self.grad_norm = torch.zeros((), device=self.hardware.device)

        self.objective: Any = experiment.objective
        self.uses_fsdp = experiment.uses_fsdp
        self.uses_ddp = self.world.size > 1 and not self.uses_fsdp
        self.may_have_unused_params = not getattr(self.model, "uses_all_parameters", False)
        if self.uses_ddp:
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=self.may_have_unused_params)
        if self.config.compile:
            self.objective = torch.compile(self.objective, dynamic=False)
            exclude_compile_time(*self.timers)
        self.captured_passes: CapturedPasses | None = None
        if self.config.cuda_graph and not find_capture_obstacle(experiment):
            self.captured_passes = CapturedPasses(self._run_passes, self.params, self.hardware.dtype)
            self.optimizer_adapter.enable_cuda_graphs()
        self.optimizer_adapter.set_train_mode()

    def take_step(self, batches: Iterator[Any]) -> None:
        with self.train_timer.measure_scope():
            if self.step % self.config.train.log_every == 0:
                self.loss_sum.zero_()
            self.step += 1
            with self.data_timer.measure_scope():
                batch = next(batches)
            micro_batches = self._split_batch(batch)
            optimizer_warms_up = "warmup_steps" in self.config.optimizer
            self.optimizer_adapter.set_lr_factor(self._compute_lr_factor(include_warmup=not optimizer_warms_up))

            if self.optimizer_adapter.needs_closure:  # as in L-BFGS; time/optimizer then includes both passes
                with self.optimizer_timer.measure_scope():
                    loss = self.optimizer.step(
                        lambda: self.world.all_reduce_tensor(self._compute_gradients(micro_batches))
                    )
                self.loss_sum += loss / self.world.size
            else:
                self.loss_sum += self._compute_gradients(micro_batches)
                with self.optimizer_timer.measure_scope():
                    self.optimizer_adapter.take_step()
            if decay := self.config.train.ema:
                # Adam's bias correction, which drops the initial weights
                weight = (1 - decay) / (1 - decay ** (self.step - self.ema_start_step))
                with torch.no_grad():
                    foreach_lerp_([*map(to_local, self.ema)], [*map(to_local, self.params)], weight)

    def _split_batch(self, batch: Any) -> list[MicroBatch]:
        """Split this rank's `batch`, which is on the CPU, into micro-batches on the device."""
        size, task, device_batch = len(self.example_indices), self.experiment.task, move_batch(batch, self.hardware)
        index_ranges = split_micro_batches(range(size), self.experiment.micro_batch_size)
        weights = [get_batch_weight(task, slice_batch(batch, indices, size), len(indices)) for indices in index_ranges]
        weights_by_rank = self.world.all_gather_objects(weights)
        total_weight = sum(map(sum, weights_by_rank))
        if not total_weight > 0:
            raise UserError(
                f"the batch of step {self.step} has nothing to train on:"
                f" Task.weight summed to {total_weight:g} over all ranks; expected a positive value"
            )
        micro_batches = [
            MicroBatch(slice_batch(device_batch, indices, size), weight / total_weight, weight > 0)
            for indices, weight in zip(index_ranges, weights, strict=True)
        ]
        return self._pad_micro_batches(micro_batches, weights_by_rank) if self.uses_fsdp else micro_batches

    def _pad_micro_batches(
        self, micro_batches: list[MicroBatch], weights_by_rank: list[list[float]]
    ) -> list[MicroBatch]:
        """Pad `micro_batches` so that every FSDP rank runs the same number of forward passes.

        Padding has loss weight 0. It must be a micro-batch whose `Task.weight` is positive, because an empty mean
        gives NaN gradients; a rank with none copies one from another rank.
        """
        counts = [sum(weight > 0 for weight in weights) for weights in weights_by_rank]
        micro_batches = [micro_batch for micro_batch in micro_batches if micro_batch.has_weight]
        padding_batches = [micro_batch.batch for micro_batch in micro_batches[:1]]
        if not min(counts):
            gathered_batches = self.world.all_gather_objects(map_tensors(Tensor.cpu, padding_batches))
            padding_batches = move_batch(next(filter(None, gathered_batches)), self.hardware)
        return micro_batches + [MicroBatch(padding_batches[0], 0.0, True)] * (max(counts) - len(micro_batches))

    def _compute_gradients(self, micro_batches: list[MicroBatch]) -> Tensor:
        """Leave the global batch's clipped gradient in the model, and return this rank's term of the mean loss."""
        # Seed dropout from the step, so that no generator state must be saved and evaluation cannot affect it.
        seed_sequence = np.random.SeedSequence([self.config.seed, self.step, self.world.rank])
        self.hardware.seed_generators(int(seed_sequence.generate_state(1)[0]))
        loss, self.grad_norm = (self.captured_passes or self._run_passes)(micro_batches)
        return loss

    def _run_passes(self, micro_batches: list[MicroBatch]) -> tuple[Tensor, Tensor]:
        """Return the loss and the gradient's norm. A CUDA graph may replay this, so it must not depend on the step."""
        train, world = self.config.train, self.world
        self.model.zero_grad()
        total_loss = torch.zeros_like(self.loss_sum)
        for index, (batch, loss_weight, has_weight) in enumerate(micro_batches):
            with ExitStack() as exit_stack:
                if self.uses_fsdp and not loss_weight:  # padding
                    exit_stack.enter_context(preserve_tensors(self.model.buffers()))
                if self.uses_ddp and index < len(micro_batches) - 1:
                    exit_stack.enter_context(self.objective.no_sync())
                if self.uses_fsdp and self.may_have_unused_params:
                    exit_stack.enter_context(check_used_params(self.params, world))
                with self.hardware.use_training_precision():
                    loss = self.objective(batch, has_weight)
                if not isinstance(loss, Tensor) or loss.ndim:
                    raise UserError("the task's loss must be one number, the batch's mean, in a tensor")
                loss = loss * loss_weight
                (loss * world.size).backward()  # DDP and FSDP divide by the number of ranks
            total_loss += loss.detach()
        grad_norm = to_full_tensor(nn.utils.get_total_norm([p.grad for p in self.params if p.grad is not None]))
        if train.clip:
            nn.utils.clip_grads_with_norm_(self.params, train.clip, grad_norm)
        return total_loss, grad_norm

    def _compute_lr_factor(self, include_warmup: bool) -> float:
        train = self.config.train
        warmup_steps = self.config.optimizer.get("warmup_steps", train.warmup_steps)
        decay_factor = compute_decay_factor(self.config.schedule, self.step, train.steps, warmup_steps)
        return decay_factor * compute_warmup_factor(self.step, warmup_steps) if include_warmup else decay_factor

    def get_progress(self) -> Progress:
        origin, data = self.experiment.origin, self.experiment.data
        example_count = (self.step - origin["step"]) * self.config.train.batch_size
        flops = origin["flops"]
        if flops is None and origin["tokens"] == origin["examples"] * data.tokens_per_example:
            flops = origin["examples"] * (self.flops_per_example or 0)  # formats 1 and 2 have no count
        return Progress(
            step=self.step,
            examples=origin["examples"] + example_count,
            tokens=origin["tokens"] + example_count * data.tokens_per_example,
            flops=flops + example_count * self.flops_per_example
            if flops is not None and self.flops_per_example
            else None,
            seconds=self.train_timer.get_total_seconds(),
            positions=self.experiment.get_positions(example_count),
        )

    def get_metrics(self) -> MetricsRecord:
        """Return the training metrics of the current step. It synchronises the device, and every rank must call it."""
        train, origin, progress = self.config.train, self.experiment.origin, self.get_progress()
        seconds = progress["seconds"]
        row: MetricsRecord = {"step": self.step, "examples": progress["examples"]}
        if progress["tokens"] or self.experiment.data.tokens_per_example:
            row["tokens"] = progress["tokens"]
        if progress["flops"] is not None:
            row["flops"] = progress["flops"]
        row["time/train"] = seconds
        row["time/optimizer"] = self.optimizer_timer.get_total_seconds()
        row["time/data"] = self.data_timer.get_total_seconds()
        row["time/eval"] = self.eval_timer.get_total_seconds()
        if self.step == origin["step"]:
            return row
        loss_count = min((self.step - 1) % train.log_every + 1, self.step - self.loss_start_step)
        examples_per_second = (progress["examples"] - origin["examples"]) / (seconds - origin["seconds"])
        row |= {
            "train/loss": self.world.all_reduce_tensor(self.loss_sum).item() / loss_count,
            "train/lr": self.optimizer_adapter.peak_lrs[0] * self._compute_lr_factor(include_warmup=True),
            "train/grad_norm": self.grad_norm.item(),
            "train/examples_per_second": examples_per_second,
        }
        if tokens_per_example := self.experiment.data.tokens_per_example:
            row["train/tokens_per_second"] = examples_per_second * tokens_per_example
        if self.flops_per_example and self.peak_flops and self.step > self.launch_step:
            flop_count = (self.step - self.launch_step) * train.batch_size * self.flops_per_example
            row["train/mfu"] = flop_count / (seconds - self.launch_seconds) / (self.peak_flops * self.world.size)
        row |= self.hardware.get_peak_memory()
        optimizer_metrics = self.optimizer_adapter.get_metrics()
        if names := sorted(optimizer_metrics.keys() & row.keys()):
            raise UserError(f"the optimizer's metrics() returns {names[0]!r}, which the runner logs. Use another name")
        return row | optimizer_metrics

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which on rank 0 is complete and independent of the rank count. Every rank must call it."""
        optimizer_state = self.optimizer_adapter.state_dict()
        state = {
            "step": self.step,
            "model": self.model.state_dict(),
            "optimizer": optimizer_state,
            "ema": self.ema,
            "loss_sum": self.world.all_reduce_tensor(self.loss_sum),
            "grad_norm": self.grad_norm,
            "seconds": [timer.get_total_seconds() for timer in self.timers],
            "progress": self.get_progress(),
            "ema_start_step": self.ema_start_step,
            "loss_start_step": self.loss_start_step,
            "initial_hyperparameters": self.optimizer_adapter.get_initial_hyperparameters(),
        }
        return gather_to_rank0(state, self.world) if self.uses_fsdp else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model_state, ema = state["model"], state["ema"]
        add_saved_multipliers(self.model, model_state)  # an ancestor's `init_from` may have brought one
        if self.uses_fsdp:
            current_state = self.model.state_dict()
            model_state = copy.copy(model_state)  # keeps `_metadata`, which holds the modules' versions
            model_state.update({name: shard_like(full, current_state.get(name)) for name, full in model_state.items()})
            ema = list(map(shard_like, ema, self.params))
        self.step = state["step"]
        self.ema_start_step, self.loss_start_step = state.get("ema_start_step", 0), state.get("loss_start_step", 0)
        self.model.load_state_dict(model_state)
        self.optimizer_adapter.load_state_dict(state["optimizer"])
        for average, saved_average in zip(self.ema, ema, strict=True):
            average.copy_(saved_average)
        self.loss_sum.zero_()
        if self.world.is_main_process:  # the saved value is the sum over all ranks
            self.loss_sum.copy_(state["loss_sum"])
        self.grad_norm = state["grad_norm"].clone()  # `state` may be memory-mapped
        for timer, seconds in zip(self.timers, state["seconds"], strict=False):  # released formats have fewer timers
            timer.total = seconds
        self.launch_step, self.launch_seconds = self.step, self.train_timer.total
