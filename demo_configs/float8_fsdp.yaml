# Autocast, torch.compile, FSDP and float8 together, in one graph.
# Needs: pip install 'cgtop[float8]'. For several GPUs, add devices=N.
model:
  class_path: cgtop.core.workloads.GPT
  init_args: {width: 1024, depth: 4, heads: 16, context: 256}
loss: cgtop.core.workloads.token_cross_entropy
data:
  class_path: cgtop.core.workloads.LibrarySource
  init_args: {context: 256}
  batch_size: 16
  shuffle: true
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-4, betas: [0.9, 0.95]}
scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: &steps 20_000}
precision: bf16
steps: *steps
compile: true
float8: true
parallel: fsdp
