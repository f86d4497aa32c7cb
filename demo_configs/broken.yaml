# Two lines split the graph and one keeps Python running. Fix them live: `d` lists, `e` edits, `r` reloads.
model: {class_path: broken.py:Model}
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 16, out_features: 4}
  batch_size: 32
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.01}
steps: 3_000_000
