model: pieces.py:network
loss: torch.nn.MSELoss
data: {class_path: pieces.py:samples, batch_size: 8}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.05, momentum: 0.9}}
steps: 24
