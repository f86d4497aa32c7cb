# torchvision's ResNet-18 on images the size of CIFAR's.
model:
  class_path: torchvision.models.resnet18
  init_args: {num_classes: 10}
loss: torch.nn.CrossEntropyLoss
data:
  class_path: pieces.py:images
  init_args: {count: 8192, size: 32, classes: 10}
  batch_size: 64
  shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args: {lr: 0.01, momentum: 0.9}
precision: bf16
channels_last: true
steps: 100
