# sigmoid(layer_norm(x)) in fp16.
# `cgtop bench` sets eager beside fused and launched beside replayed; compile=true trains it fused.
model:
  class_path: cgtop.core.workloads.NormSigmoid
  init_args: {shape: [8192, 512]}
data:
  class_path: cgtop.core.workloads.Targets
  init_args: {width: 512}
  batch_size: 1
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 1.0}
precision: fp16
steps: 500_000
