# dropout(relu(x + bias)) in fp16.
# `cgtop bench` sets eager beside fused and launched beside replayed; compile=true trains it fused.
model:
  class_path: cgtop.core.workloads.BiasReluDropout
  init_args: {shape: [32, 196, 4096], p: 0.6}
data:
  class_path: cgtop.core.workloads.Targets
  init_args: {width: 4096}
  batch_size: 1
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 1.0}
precision: fp16
steps: 500_000
