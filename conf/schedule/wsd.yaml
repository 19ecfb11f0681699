# Warm-up, stable, then a linear decay.
name: wsd
final: 0.0        # the last rate, as a share of the peak
decay_share: 0.2  # of train.steps
