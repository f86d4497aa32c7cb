# A four-layer perceptron in fp16 that learns to tell 16 classes apart.
model:
  class_path: cgtop.core.workloads.MLP
  init_args: {in_features: 512, width: 512, depth: 4, classes: 16}
loss:
  class_path: torch.nn.CrossEntropyLoss
data:
  class_path: cgtop.core.workloads.RandomClassification
  init_args: {in_features: 512, classes: 16}
  batch_size: 128
  shuffle: true
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 3e-4}
scheduler:
  class_path: torch.optim.lr_scheduler.CosineAnnealingLR
  init_args: {T_max: &steps 500_000}
precision: fp16
steps: *steps
