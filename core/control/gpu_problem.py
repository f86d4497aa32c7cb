"""Why a GPU that is there cannot be used."""

import os
import re
import warnings

import torch

from ..system import gpus

_OTHER_BUILD = "install a torch that is built for it (pytorch.org/get-started)"


def gpu_problem(index: int = 0) -> str:
    """Empty if the GPU works, if there is none, or if it is hidden on purpose. No CUDA context is made."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return ""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _card_problem(index) if index < torch.cuda.device_count() else ""
    cards, unread = gpus.all_gpus()
    if not cards and not gpus.card_on_bus():
        return ""
    name, build = f"torch {torch.__version__}", torch.version.cuda
    if build is None:
        card = cards[0].name if cards else "NVIDIA card"
        return f"{name} is a CPU build. To use the {card}, install one with CUDA (pytorch.org/get-started)."
    if not cards:
        return f"the NVIDIA card's driver does not answer ({unread}). See what `nvidia-smi` says."
    if (driver := gpus.driver_cuda()) and driver[0] < int(build.split(".")[0]):
        runs = f"the driver runs CUDA {driver[0]}.{driver[1]} at most"
        return f"{name} is built for CUDA {build}, and {runs}. Update the driver, or {_OTHER_BUILD}."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and not said:
        return f"CUDA_VISIBLE_DEVICES={visible} names none of this machine's GPUs."
    return f"{name} cannot start CUDA: {str(said[0].message).splitlines()[0] if said else 'it finds no GPU.'}"


def _card_problem(index: int) -> str:
    """Machine code (`sm_`) runs on later cards of its own generation, and PTX (`compute_`) on all later."""
    card = torch.cuda.get_device_capability(index)
    matches = (re.match(r"(sm|compute)_(\d+)(\d)", each) for each in torch.cuda.get_arch_list())
    built = [(match[1], (int(match[2]), int(match[3]))) for match in matches if match]
    if not built or any(arch <= card and (kind == "compute" or arch[0] == card[0]) for kind, arch in built):
        return ""
    name = f"{torch.cuda.get_device_name(index)} (sm_{card[0]}{card[1]})"
    return f"torch {torch.__version__} has no kernels for the {name}: {_OTHER_BUILD}."
