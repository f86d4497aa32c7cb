# A linear layer in fp16: the step is all launch overhead, so replay gains the most.
# The loss scale doubles every 200 steps until gradients overflow, and those steps are skipped.
model:
  class_path: torch.nn.Linear
  init_args: {in_features: 16, out_features: 4}
loss:
  class_path: torch.nn.MSELoss
data:
  class_path: cgtop.core.workloads.RandomRegression
  init_args: {in_features: 16, out_features: 4}
  batch_size: 32
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.1}
scheduler:
  class_path: torch.optim.lr_scheduler.ExponentialLR
  init_args: {gamma: 0.99999}
precision: fp16
loss_scale: {init: 256, growth: 2, backoff: 0.5, growth_interval: 200}
steps: 7_000_000
