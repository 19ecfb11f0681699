# @package optimizer
# tuned=none keeps each optimizer's own defaults, whatever the model.
