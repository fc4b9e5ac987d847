# Patterns are regular expressions for one lower-cased line. Every repeat is bounded, which keeps matching linear.

causes:
  cuda-oom:
    advice: Lower `workers`, mark the test `needs_gpu(memory=...)` or `needs_gpu(exclusive=True)`, or make it smaller.
  wrong-arch:
    advice: Build the code for this GPU's compute capability, or mark the test `needs_gpu(capability=...)`.
  driver:
    advice: Check `nvidia-smi` on the host, then update its driver or give this target an older `image.cuda`.
  cuda-fault:
    advice: A kernel faulted; repeat the test with CUDA_LAUNCH_BLOCKING=1 or under compute-sanitizer to find it.
  nccl:
    advice: Look for the first rank that failed or fell behind, and repeat the test with NCCL_DEBUG=INFO.
    transient: true
  shm:
    advice: Free or enlarge /dev/shm, or use fewer `workers` or data loader processes.
  network:
    advice: Check this machine's connection, or keep the download in one of the matrix's `caches`.
    transient: true
  auth:
    advice: Name the token's variable in the group's `secrets`, and check that the token may read this resource.
  port-in-use:
    advice: Bind port 0 and let the system choose, since tests that run side by side cannot share a fixed port.
    transient: true
  disk-full:
    advice: Free disk space or quota where the test writes (caches, temporary files, the engine's storage).
  gpu-lost:
    advice: Check `nvidia-smi` and the Xid lines in `dmesg` on the host; the GPU may need a reset or repair.
    transient: true
  host-oom:
    advice: The machine or container ran out of RAM; lower `workers`, or give it more memory.
  collection:
    advice: The file could not be imported; fix the error shown, or add the missing package to `image.requirements`.

# The first rule that matches decides, so roots come before their symptoms.
rules:
  - cause: gpu-lost
    match: ['uncorrectable ecc error', 'failed to initialize nvml: unknown error', 'fallen off the bus']
  - cause: driver
    match: ['driver version is insufficient', 'driver/library version mismatch', 'unsupported toolchain']
  - cause: wrong-arch
    match: ['no kernel image is available', 'requires capability \d', 'is not defined for option .gpu-name']
  - cause: shm
    match: ['out of shared memory', 'error while creating shared memory segment']
  - cause: cuda-oom
    match: ['cuda out of memory', 'resource_exhausted: out of memory', 'cublas_status_alloc_failed']
  - cause: cuda-fault
    match: ['illegal memory access', 'device-side assert triggered', 'misaligned address']
  - cause: disk-full
    match: ['no space left on device', 'disk quota exceeded']
  - cause: auth
    match: ['gated repo', '40[13] client error']
  - cause: port-in-use
    match: ['address already in use']
  - cause: network
    match: ['429 client error', 'read timed out', 'temporary failure in name resolution', 'connection reset by peer']
    unless: ['localhost', '127\.0\.0\.1']
  - cause: nccl
    symptom: true
    match: ['watchdog caught collective', 'nccl error']

deaths: ['calledprocesserror', 'engine core initialization failed', 'returncode', 'processexitedexception']
harmless: ['warning', 'retrying']
never_harmless: []
