"""For Lightning's `Trainer`, which by itself both validates and saves y."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from optimizers.engine import batch_norm
from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.integrations.statistics_batches import sample_batches

# Keyed by id(module). The hook itself is a module-level function, so that the module can still be pickled.
_swap_callbacks: dict[int, Callable[[], None]] = {}


class AveragedWeights(Callback):
    """Validation, checkpoints and the final model all hold x, with BatchNorm's statistics recomputed.

    Args:
        batches: replace the sample of training data for those statistics.
        forward: runs the module on one batch. By default it is called on the batch, or on a sequence's first item.
    """

    def __init__(
        self, batches: Iterable[Any] | None = None, forward: Callable[[LightningModule, Any], object] | None = None
    ) -> None:
        self.batches, self.forward = batches, forward
        self.norms: list[Any] = []
        self.frozen_norms: list[Any] = []  # the BatchNorm layers that are in eval mode during training
        self.hooks = ExitStack()
        self.in_batch = False  # during a batch, `state_dict` is called by user code and must leave y in the model

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A weights-only checkpoint calls no callback, but every checkpoint calls the module's `state_dict`.
        _swap_callbacks[id(pl_module)] = lambda: None if self.in_batch else self._swap_in_x(trainer, pl_module)
        self.hooks.callback(_swap_callbacks.pop, id(pl_module))
        self.hooks.enter_context(pl_module.register_state_dict_pre_hook(_run_swap_callback))
        self.norms = batch_norm.find_tracking_layers(pl_module)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.in_batch = True
        self.frozen_norms = [norm for norm in self.norms if not norm.training]
        for optimizer in _get_schedule_free_optimizers(trainer):
            optimizer.train()

    def on_train_batch_end(self, *_: Any) -> None:
        self.in_batch = False

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._swap_in_x(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.hooks.close()
        self._swap_in_x(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.hooks.close()
        if isinstance(exception, KeyboardInterrupt | SystemExit):  # Ctrl-C or SIGTERM, which a save may follow
            self._swap_in_x(trainer, pl_module)

    def _swap_in_x(self, trainer: Trainer, module: LightningModule) -> None:
        optimizers = [item for item in _get_schedule_free_optimizers(trainer) if item.training and item.state]
        if not optimizers:
            return
        for optimizer in optimizers[:-1]:
            optimizer.eval(keep_statistics=True)  # the last optimizer recomputes them
        batches = sample_batches(trainer.train_dataloader) if self.batches is None else self.batches
        on_device = (trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(b)) for b in batches)
        forward = partial(self.forward, module) if self.forward else None
        if not forward and len(self.norms) > len(self.frozen_norms) and type(module).forward is LightningModule.forward:
            raise ValueError("to recompute BatchNorm, define the module's forward, or set AveragedWeights(forward=...)")
        with batch_norm.preserve_modes(module):  # as they are during training, and not during validation
            module.train()
            for norm in self.frozen_norms:
                norm.eval()
            optimizers[-1].eval(on_device, model=module, forward=forward)


def _run_swap_callback(module: LightningModule, *_: Any) -> None:
    if swap_in_x := _swap_callbacks.get(id(module)):
        swap_in_x()


def _get_schedule_free_optimizers(trainer: Trainer) -> list[MatrixOptimizer]:
    return [item for item in trainer.optimizers if isinstance(item, MatrixOptimizer) and item.schedule_free]
