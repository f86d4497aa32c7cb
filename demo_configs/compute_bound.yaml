# A GPT of 200 million weights: matrix products fill the step, so replay gains little.
model:
  class_path: cgtop.core.workloads.GPT
  init_args: {width: 2048, depth: 4, heads: 16, context: 512}
loss: cgtop.core.workloads.token_cross_entropy
data:
  class_path: cgtop.core.workloads.LibrarySource
  init_args: {context: 512}
  batch_size: 16
  shuffle: true
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1e-4, betas: [0.9, 0.95]}
scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: &steps 5_000}
precision: bf16
steps: *steps
