defaults:
  - _self_
  - optimizer: sf_normuon
  - model: gpt_tiny
  - dataset: stdlib
  - task: null
  - schedule: auto
  - optional tuned: ${optimizer}_${model}
  - experiment: null
  # An experiment's values for one optimizer. `tuned` is selectable only if overridden, so tuned=none skips these too.
  - optional experiment/tuned: ${oc.select:experiment,none}_${oc.select:tuned,${optimizer}}
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0               # of the initial weights, the order of the data, augmentation and dropout
device: auto          # auto, cpu, cuda or cuda:N; auto uses a GPU if there is one
precision: auto       # bf16 (autocast over float32 weights), fp32 or fp64; auto is bf16 where the hardware has it
compile: false        # torch.compile for the model, its loss and the optimizer's update
cuda_graph: false     # on one GPU, replay each step as CUDA graphs
parallel: ddp         # under torchrun; fsdp also shards the weights, the gradients and all optimizer state
output: results/runs  # the parent of the run directories
resume: auto          # always also resumes a run that another version of the code started
wait: false           # true waits for another process that is training this run, where false is an error
curves: true          # draw curves.png
init_from: null       # a run directory or a file of weights to start from, with a fresh optimizer
continue_from: null   # a run directory or a kept checkpoint, whose weights, optimizer state and step this run continues

train:
  steps: 500              # 0 only evaluates
  tokens: null            # or the length in tokens, rounded up to a step
  tokens_per_parameter: null  # or in tokens for each parameter of the model
  epochs: null            # or in passes over the training data
  batch_size: 16          # examples a step, over all ranks
  micro_batch_size: null  # examples a forward pass on one rank; null is the rank's part of the batch
  warmup_steps: 50
  clip: 1.0               # the largest gradient norm; null or 0 does not clip
  decay_gains: false      # whether weight decay applies to norm weights and biases
  ema: null               # a decay such as 0.99 also evaluates a moving average of the weights
  log_every: 10
  eval_every: 100
  export_at: []           # steps at which the model is also exported
  checkpoint_every: 200
  checkpoint_at: []       # steps whose checkpoints are kept, for continue_from
  max_minutes: null       # stop this launch cleanly after this many minutes

scaling:
  base_width: null  # the model width at which the hyperparameters were tuned; they are scaled to model.width

diagnostics:
  every: 100          # steps between the per-layer statistics in layers.jsonl; 0 turns them off
  initial_loss: true  # whether an untrained model is evaluated at step 0

wandb:
  mode: auto  # online, offline or disabled; auto follows WANDB_MODE, or else is online if you are logged in
  project: ${oc.env:WANDB_PROJECT,anytime-runner}
  entity: null
  group: null  # null gives each sweep a separate group

hydra:
  # The runner names and writes the run directory itself.
  run:
    dir: .
  output_subdir: null
  sweep:
    dir: ${output}/.sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
  job:
    name: runner
  callbacks:
    sweep:
      _target_: runner.launch.sweep.SweepCallback
  help:
    template: |
      Train with SF-NorMuon, FOAM or a baseline.

      Examples
        python -m runner
        python -m runner optimizer=foam optimizer.tau=0.5 train.steps=2000 seed=1
        python -m runner dataset=text dataset.path=notes.txt
        python -m runner model=vit_tiny dataset=fashion_mnist dataset.path=DIR
        python -m runner model=hf model.name=distilbert/distilgpt2 dataset=text dataset.path=notes.txt
        python -m runner -m optimizer=sf_normuon,foam,adamw optimizer.lr=3e-3,1e-2 seed=0,1,2
        torchrun --standalone --nproc-per-node=8 -m runner experiment=gpt_125m_fineweb
        python -m runner.report results/runs
        python -m runner.compare adamw sf_normuon experiment=small_language train.steps=300

      Choices (group=choice)
      $APP_CONFIG_GROUPS

      Keys (key=value), for the choices on this command line
      $CONFIG
      Repeat a command to resume it. --hydra-help lists Hydra's own options.
