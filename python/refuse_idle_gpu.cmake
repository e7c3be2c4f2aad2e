# pip hides a build's messages, so a package that cannot use this machine's GPU has to be asked for.

string(TOUPPER "${NYBBLE_CUDA}" cuda_wanted)
if(cuda_wanted STREQUAL "AUTO" AND NOT NYBBLE_HAS_CUDA)
  execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
  if(gpus MATCHES "^GPU " OR EXISTS /dev/nvidiactl)
    message(FATAL_ERROR
      "This machine has an NVIDIA GPU, but no CUDA compiler (nvcc) was found. "
      "Install the CUDA toolkit and put nvcc on PATH, or name it in CUDACXX. "
      "For a package that uses only the CPU, set NYBBLE_CUDA=OFF in the environment.")
  endif()
endif()
