# @package optimizer
# As the authors' code does.
warmup_decay: true
