"""The description of a run that is printed before its first step."""

import re
import textwrap
from collections import defaultdict

from optimizers.engine.shards import to_local
from optimizers.scaling import get_lr_factor
from runner.config import ScheduleConfig
from runner.data.base import Data
from runner.models.hf import ModelSource
from runner.runs import records, weights
from runner.runs.parents import get_order_key
from runner.runs.records import FINAL_STATUSES, Settings
from runner.runs.run_directories import RunDirectory
from runner.system.ranks import World
from runner.tracking.console import LABEL_WIDTH, Field
from runner.train.capture import find_capture_obstacle
from runner.train.continue_from import describe_changes
from runner.train.experiment import Experiment, count_parameters
from runner.train.scaling import describe_scaling
from runner.train.schedules import compute_decay_factor

WRAP_WIDTH = 99
MAX_UNREPORTED_LR_JUMP = 0.05  # as a fraction of the peak


def build_header(experiment: Experiment, directory: RunDirectory) -> list[Field]:
    """Every rank must call it."""
    config, hardware, rank_count = experiment.config, experiment.hardware.get_description(), experiment.world.size
    ranks = f", {rank_count} ranks, {config.parallel}" if rank_count > 1 else ""
    parameter_count = count_parameters(experiment.model)

    def redact_fields(fields: list[Field]) -> list[Field]:
        return [(label, config.redactor.redact_text(text, on_console=True)) for label, text in fields]

    fields = [
        ("device", "{device} ({name}), {threads} threads, {precision}".format(**hardware) + ranks),
        *_build_graph_fields(experiment),
        *redact_fields(_build_data_fields(experiment)),
        ("model", f"{config.names.model}, {parameter_count:,} parameters"),
        *redact_fields(_build_model_fields(experiment)),
        *redact_fields(_build_parent_fields(experiment, directory.identity.settings)),
        ("length", _describe_length(experiment)),
        ("optimizer", _describe_optimizer(experiment)),
        *_build_routing_fields(experiment),
        *describe_scaling(experiment.width_scaling, experiment.model, experiment.optimizer, _format_names),
        ("memory", _describe_memory(experiment)),
    ]
    if experiment.optimizer_adapter.predicts_state_bytes:
        fields.append(build_state_field(experiment))
    return [*fields, ("folder", str(directory.path))]


def build_state_field(experiment: Experiment) -> Field:
    """Describe the size of the optimizer's state. Every rank must call it."""
    size = _format_size_range(experiment.optimizer_adapter.get_state_bytes(), experiment.world)
    return "state", f"{size} on each rank" if experiment.world.size > 1 else size


def _build_graph_fields(experiment: Experiment) -> list[Field]:
    if not experiment.config.cuda_graph:
        return []
    obstacle = find_capture_obstacle(experiment)
    return [("  graphs", f"none, because {obstacle}: steps run eagerly" if obstacle else "steps replay as CUDA graphs")]


def _describe_memory(experiment: Experiment) -> str:
    params, world = list(experiment.model.parameters()), experiment.world
    weight_size = _format_size_range(sum(to_local(p).nbytes for p in params), world)
    gradient_size = _format_size_range(sum(to_local(p).nbytes for p in params if p.requires_grad), world)
    sizes = f"weights {weight_size}, gradients {gradient_size}"
    return f"{sizes} on each rank" if world.size > 1 else sizes


def _format_size_range(local_bytes: int, world: World) -> str:
    """Format the minimum and maximum of `local_bytes` over the ranks."""
    sizes = world.all_gather_objects(local_bytes)
    low, high = (f"{size / 1e6:,.{1 if size > 1e6 else 3}f}" for size in (min(sizes), max(sizes)))
    return f"{low} MB" if low == high else f"{low} to {high} MB"


def _build_data_fields(experiment: Experiment) -> list[Field]:
    data = experiment.data
    fields = [("data", f"{experiment.config.names.dataset}: {data.description}")]
    fields += [(f"  {label}", text) for label, text in data.details.items() if text]
    if data.copies_left_out:
        fields.append(("  copies", f"{data.copies_left_out:,} left out of training, as copies of held-out data"))
    return fields


def _build_model_fields(experiment: Experiment) -> list[Field]:
    config, fields = experiment.config, []
    if isinstance(source := getattr(experiment.model, "source", None), ModelSource):
        fields.append(("  from", source.description))
        if mean := config.dataset.get("mean"):
            fields.append(("  pixels", f"normalised by mean {mean} and std {config.dataset.get('std')}"))
    if config.init_from and not experiment.parent:
        path = weights.resolve_weights_path(config.init_from)
        step = weights.read_export_header(path).get("step")
        fields.append(("  weights", f"from {path}, of step {step}" if step else f"from {path}"))
    if config.task:
        fields.append(("task", config.task["_target_"]))
    return fields


def _build_parent_fields(experiment: Experiment, settings: Settings) -> list[Field]:
    if not (parent := experiment.parent):
        return []
    step = parent.record["step"]
    if not parent.summary:
        return [("parent", f"{parent.checkpoint_path}, at step {step:,}, which no longer exists")]
    fields = [("parent", f"{parent.checkpoint_path}, at step {step:,}")]
    status, parent_settings = parent.summary["status"], parent.summary["settings"]
    if status == "diverged":
        fields.append(("  status", f"it diverged at step {parent.summary['step']:,}"))
    elif status not in FINAL_STATUSES and parent.checkpoint_path.name == records.CHECKPOINT:
        fields.append(("  status", f"{status}; if it trains further, this command starts another run"))
    if changes := describe_changes(parent_settings, settings):
        fields.append(("  changes", f"\n{'':{LABEL_WIDTH}} ".join(changes)))
    factors = _compute_decay_factor(parent_settings, step), _compute_decay_factor(settings, step + 1)
    if abs(factors[0] - factors[1]) > MAX_UNREPORTED_LR_JUMP:
        fields.append(("  schedule", "the learning rate jumps from {:.0%} to {:.0%} of its peak".format(*factors)))
    return [*fields, ("  order", _describe_order(experiment))]


def _describe_order(experiment: Experiment) -> str:
    def describe_position(data: Data) -> str:
        position = experiment.origin["positions"].get(get_order_key(data.fingerprint, experiment.config.seed))
        if not position:
            return "starts at the beginning, since the data or the seed is new"
        return f"continues after {position:,} examples"

    if experiment.position_offset is None:
        return "continues by step, since the data has no fixed order, so examples may repeat or be skipped"
    sources = experiment.data.weighted_sources.items()
    descriptions = [f"{name} {describe_position(data)}" for name, (data, weight) in sources if weight]
    return "; ".join(descriptions) or describe_position(experiment.data)


def _compute_decay_factor(settings: Settings, step: int) -> float:
    train = settings["train"]
    warmup_steps = settings["optimizer"].get("warmup_steps", train["warmup_steps"])
    return compute_decay_factor(ScheduleConfig(**settings["schedule"]), step, train["steps"], warmup_steps)


def _describe_length(experiment: Experiment) -> str:
    train, data = experiment.config.train, experiment.data
    if not train.steps:
        return "no steps: the model is only scored"
    step_count = train.steps - experiment.origin["step"]
    example_count = step_count * train.batch_size
    parts = [f"{step_count:,}{' more' if experiment.parent else ''} steps of {train.batch_size:,} examples"]
    if data.tokens_per_example:
        parts.append(f"{example_count * data.tokens_per_example:,} tokens")
    if data.train_size:
        parts.append(f"{example_count / data.train_size:,.2f} epochs")
    return ", ".join(parts)


def _describe_optimizer(experiment: Experiment) -> str:
    config, group = experiment.config, experiment.optimizer.param_groups[0]
    parts, has_relative_damping = [config.names.optimizer], group.get("damping") == "relative"
    if "grafting" in group and "bias_correction" in group:
        variants = {
            (True, True): "the paper's form" if has_relative_damping else "as the paper ran it",
            (False, False): "the bare equations",
        }
        variant = variants.get((group["grafting"], group["bias_correction"]), "a mixed form")
        parts[0] += f" ({variant}: grafting={group['grafting']}, root={group['root']:g})"
    if has_relative_damping:
        parts.append("relative damping")
    warmup_steps = config.optimizer.get("warmup_steps", config.train.warmup_steps)
    schedule = "schedule-free" if experiment.optimizer_adapter.is_schedule_free else f"{config.schedule.name} schedule"
    parts += [f"lr {group['lr'] / get_lr_factor(group):g}", schedule, f"{warmup_steps} warm-up steps"]
    if warmup_steps >= config.train.steps > 0 and config.schedule.name != "constant":
        parts.append("so this run ends before the rate decays: lower train.warmup_steps")
    return ", ".join(parts)


def _build_routing_fields(experiment: Experiment) -> list[Field]:
    """List the trainable parameters under each update rule."""
    optimizer, routing = experiment.optimizer, experiment.optimizer_adapter.get_routing()
    param_names = {p: name for name, p in experiment.model.named_parameters()}
    group_labels: dict[bool | None, str] = {True: "matrices", False: "others"}
    names_by_rule = defaultdict(list)
    for group in optimizer.param_groups:
        group_label = group_labels.get(group.get("matrix"), type(optimizer).__name__)
        for name in (param_names[p] for p in group["params"] if p.requires_grad and p in param_names):
            route = routing.get(name.removeprefix("_orig_mod."))
            names_by_rule[route.rule if route else group_label].append(name)
    if len(names_by_rule) == 1:
        return [(f"  {rule}", f"all {len(names)} tensors") for rule, names in names_by_rule.items()]
    return [(f"  {rule}", _format_names(names, set(param_names.values()))) for rule, names in names_by_rule.items()]


def _format_names(names: list[str], all_names: set[str]) -> str:
    """Replace layer numbers with * where `names` includes the parameter of every layer."""
    patterns = {name: re.sub(r"\d+", "*", name) for name in all_names}
    partial_patterns = {patterns[name] for name in all_names - set(names)}
    entries = dict.fromkeys(name if patterns[name] in partial_patterns else patterns[name] for name in names)
    text = f"{len(names)} {'tensors' if len(names) > 1 else 'tensor'}: {', '.join(entries)}"
    return f"\n{'':{LABEL_WIDTH}} ".join(textwrap.wrap(text, WRAP_WIDTH))
