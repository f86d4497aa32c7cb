# One layer overflows in fp16 after some seconds. Find and fix it live: `t` shows it, `e` edits, `r` reloads.
model:
  class_path: overflow.py:Model
  init_args: {loud_from: 40_000}
loss:
  class_path: torch.nn.MSELoss
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 16, out_features: 4}
  batch_size: 32
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.01}
precision: fp16
loss_scale: {init: 1024, growth_interval: 100}
steps: 3_000_000
