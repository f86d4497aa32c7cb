# A four-layer GPT in fp16 that learns the source of Python's own library, byte by byte.
model:
  class_path: cgtop.core.workloads.GPT
  init_args: {width: 256, depth: 4, heads: 4, context: 128}
loss: cgtop.core.workloads.token_cross_entropy
data:
  class_path: cgtop.core.workloads.LibrarySource
  init_args: {context: 128}
  batch_size: 16
  shuffle: true
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 1e-3, betas: [0.9, 0.95]}
scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: &steps 100_000}
precision: fp16
steps: *steps
