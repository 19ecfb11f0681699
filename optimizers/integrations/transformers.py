"""For transformers' `Trainer`, which by itself saves y unless it has just evaluated."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from transformers import Trainer, TrainerCallback

from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.engine.routing import route
from optimizers.integrations.statistics_batches import sample_batches


class AveragedWeights(TrainerCallback):
    """Evaluation, checkpoints, the best model and the final model all hold x, with BatchNorm's statistics recomputed.

    So does a save after Ctrl-C or another exception. Put it after any callback that asks for a save.

    Args:
        batches: replace the sample of training data for those statistics.
        forward: runs the model on one batch. By default the batch is its keyword arguments.
    """

    def __init__(
        self, batches: Iterable[Any] | None = None, forward: Callable[[Any, Any], object] | None = None
    ) -> None:
        self.batches, self.forward = batches, forward
        self.has_custom_scheduler: bool | None = None  # unknown, if the callback was added to a Trainer later
        self.hooks = ExitStack()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.has_custom_scheduler = kwargs["lr_scheduler"] is not None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not (optimizer := _get_matrix_optimizer(kwargs)):
            return
        routed_by_shape = {p for group in optimizer.param_groups if group["matrix"] is None for p in group["params"]}
        for group in [] if optimizer.matrix_rule.direction.elementwise else route(kwargs["model"]):
            is_plain_matrix = group["matrix"] and not group["transposed"] and not group["stacked"]
            for p, name in zip(group["params"], group["param_names"], strict=True):
                if p in routed_by_shape and p.squeeze().ndim > 1 and not is_plain_matrix:
                    raise ValueError(
                        f"the optimizer treats {name} as a plain hidden matrix, since it was not given the module."
                        f" Set optimizers=({type(optimizer).__name__}(model), None), not optimizer_cls_and_kwargs"
                    )
        if optimizer.ranks.count > 1:
            raise ValueError("the Trainer saves the optimizer on one rank alone, so omit process_group")
        if optimizer.schedule_free and not self.has_custom_scheduler:
            warmup_steps = 0 if args.lr_scheduler_type == "constant" else args.get_warmup_steps(state.max_steps)
            if args.lr_scheduler_type == "linear" and self.has_custom_scheduler is False:  # the Trainer's default
                lr_lambdas = kwargs["lr_scheduler"].lr_lambdas
                lr_lambdas[:] = [lambda step: min(1.0, step / warmup_steps) if warmup_steps else 1.0] * len(lr_lambdas)
            elif args.lr_scheduler_type not in ("constant", "constant_with_warmup"):
                raise ValueError('a decaying rate harms a schedule-free optimizer: set lr_scheduler_type="constant"')
            if warmup_steps and optimizer.param_groups[0]["warmup_steps"]:
                raise ValueError("both the Trainer and the optimizer would warm up: set warmup_steps on only one")
        self.hooks.close()
        if optimizer.schedule_free and (train_frame := _find_train_frame()):
            hook = _InterruptedSaveHook(
                train_frame, optimizer, partial(self.on_epoch_end, args, state, control, **kwargs)
            )
            self.hooks.enter_context(kwargs["model"].register_state_dict_pre_hook(hook))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.hooks.close()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if optimizer := _get_matrix_optimizer(kwargs):
            optimizer.train()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate or control.should_save:
            self.on_epoch_end(args, state, control, **kwargs)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Training ends here too, before the best model is loaded."""
        if (optimizer := _get_matrix_optimizer(kwargs)) and optimizer.training:
            batches = self.batches
            if batches is None:
                batches = sample_batches(kwargs["train_dataloader"], args.train_batch_size)
            forward = partial(self.forward, kwargs["model"]) if self.forward else None
            optimizer.eval(batches, model=kwargs["model"], forward=forward)


class _InterruptedSaveHook:
    """A `state_dict` pre-hook that swaps in x once `Trainer.train` has exited by an exception.

    The Trainer has no event for that, so the hook looks for the frame of that call on the threads' stacks.
    """

    def __init__(self, train_frame: FrameType, optimizer: MatrixOptimizer, swap_in_x: Callable[[], None]) -> None:
        self.train_frame: FrameType | None = train_frame
        self.optimizer, self.swap_in_x = optimizer, swap_in_x

    def __call__(self, *_: Any) -> None:
        running_frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if self.train_frame is None or self.train_frame in running_frames:
            return
        # Weights that were loaded, or trained by another optimizer, since the exception are no longer y.
        if not self.optimizer.edit_detector.has_changed_since_baseline():
            self.swap_in_x()
        self.train_frame = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a hook that does nothing, and that needs only the standard library."""
        return partial, (slice,)


def _find_train_frame() -> FrameType | None:
    train_code = inspect.unwrap(Trainer.train).__code__
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in frames if frame.f_code is train_code), None)


def _get_matrix_optimizer(kwargs: dict[str, Any]) -> MatrixOptimizer | None:
    optimizer = getattr(kwargs["optimizer"], "optimizer", kwargs["optimizer"])  # inside accelerate's wrapper
    return optimizer if isinstance(optimizer, MatrixOptimizer) else None
