name: cosine
final: 0.0  # the last rate, as a share of the peak
