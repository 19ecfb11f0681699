# Constant for schedule-free optimizers, and cosine for the others. All schedules warm up first.
name: auto
final: 0.0  # the last rate, as a share of the peak
