# Decides whether to build the CUDA back end, and for which GPUs. Sets NYBBLE_HAS_CUDA.

set(NYBBLE_HAS_CUDA false)
set(NYBBLE_HAS_TUNED_GPU_KERNELS false)
set(NYBBLE_ARCHITECTURE_COUNT 0)
