# An unchanged LightningModule, run through a real Trainer. It brings its own loss, optimizer and scheduler.
model:
  class_path: lightning_mlp.py:Classifier
  init_args: {width: 512, depth: 4, lr: 3e-4}
data:
  class_path: cgtop.core.workloads.RandomClassification
  batch_size: 128
  shuffle: true
validate:
  data:
    class_path: cgtop.core.workloads.RandomClassification
    init_args: {samples: 2048, seed: 1}
    batch_size: 512
  every: 2000
precision: bf16
steps: 100_000
