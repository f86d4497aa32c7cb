"""GPU and host readings, from NVML and psutil."""
