shows: FOAM's proxy against the true error of a stale root, on synthetic matrices (the FOAM paper's figure 8).
figures: proxy

# The paper's full size needs no GPU, so both scales have it. The drift's B is square and Gaussian, which is ours.
small: &full
  cost: 6 minutes on two cores
  sizes: [256, 512, 1024]
  roots: [2, 4]
  decays: [0.5, 1, 1.5, 2, 2.5]
  drifts: [1e-5, 1e-4, 1e-3, 1e-2, 1e-1]
  trials: 15
  dampings: [1e-8, 1e-2, 25]

paper: *full
