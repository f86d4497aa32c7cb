"""The parts that memory is split into."""

PARTS = {
    "weights": "weights and buffers",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "graphs": "graphs",
    "batches": "staged batches",
    "tensors": "activations and other tensors",
    "cache": "torch's cache",
    "cuda": "CUDA and its libraries",
    "driver": "reserved by the driver",  # NVML counts it as used, and nvidia-smi does not
    "others": "other processes",
    "unknown": "CUDA and other processes",  # where the driver does not tell them apart
    "process": "the rest of the process",  # without a GPU
}
