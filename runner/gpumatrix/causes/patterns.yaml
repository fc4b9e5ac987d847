# Patterns are regular expressions for one lower-cased line. Every repeat is bounded, which keeps matching linear.
# An alternative is tried only on text that holds its plain words, so give each one a distinctive word.

# A command follows `gpumatrix`, and is printed under its advice. {test} stands for the flags of the repro command,
# {cell} for the same without the test, and {machine} for only those that choose the target and its image.
causes:
  cuda-oom:
    advice: >-
      If it passes when the group has one worker, mark it `needs_gpu(memory=...)` or `needs_gpu(exclusive=True)`. If
      not, make it smaller.
    command: run {cell} --workers 1
  wrong-arch:
    advice: Build the code for this GPU's compute capability, or mark the test `needs_gpu(capability=...)`.
  driver:
    advice: Update the host's driver, or give this target an older `image.cuda`. `doctor` tells which it needs.
    command: doctor {machine}
  cuda-fault:
    advice: >-
      A kernel faulted, perhaps before the line shown. CUDA_LAUNCH_BLOCKING=1 finds the line, and `sanitizer: memcheck`
      in the group finds the access.
    command: run {test} --env CUDA_LAUNCH_BLOCKING=1
  nccl:
    advice: Look for the first rank that failed or fell behind. NCCL_DEBUG=INFO makes each rank say what it does.
    command: run {test} --env NCCL_DEBUG=INFO
    transient: true
  shm:
    advice: See how much room /dev/shm has. Then free or enlarge it, or use fewer `workers` or data loader processes.
    command: shell {cell} -- df -h /dev/shm
  network:
    advice: Check this machine's connection, or keep the download in one of the matrix's `caches`.
    transient: true
  auth:
    advice: Name the token's variable in the group's `secrets`, and check that the token may read this resource.
  port-in-use:
    advice: Bind port 0 and let the system choose, since tests that run side by side cannot share a fixed port.
    transient: true
  disk-full:
    advice: See which disk is full, and free space or quota there (caches, temporary files, the engine's storage).
    command: shell {cell} -- df -h
  gpu-lost:
    advice: See whether the GPU is back. If not, `dmesg` on the host has its Xid lines, and it may need a reset or repair.
    command: doctor {machine}
    transient: true
  host-oom:
    advice: The machine or container ran out of RAM. If one worker fits, lower `workers`; if not, give it more memory.
    command: run {cell} --workers 1
  sanitizer:
    advice: Fix the kernel that is named; the test's log has the whole report. Build with -lineinfo to get its line.
  collection:
    advice: The file could not be imported; fix the error shown, or add the missing package to `image.requirements`.

# The first rule that matches decides, so roots come before their symptoms.
#   match     any one of these, on a line that reports an error
#   unless    none of these, on that line or in an exception of the same chain
#   within    one of these, in the path of a traceback's frame
#   asserted  libraries say it with `assert`, so it counts in an assertion's message too
#   symptom   often the echo of another failure, so the output is searched for a root
rules:
  - cause: gpu-lost
    match:
      - 'uncorrectable (ecc|nvlink) error'
      - 'ecc_?uncorrectable|nvlink_?uncorrectable|double[- ]bit ecc error'
      - 'fallen off (of )?the bus'
      - 'gpu is lost|gpu_?is_?lost|gpu requires (a )?reset|(nvml_?error|nv_err)_?reset_?required'
      - 'nvml: unknown error|nvmlerror_unknown'
      - 'unable to (determine|detect|get) (the )?device handle for'
      - 'nvrm: xid .{0,40}: (48|62|64|74|79|94|95|119|120|140),'
      - 'rminitadapter failed|rm_init_adapter failed|nvlink information as all links are inactive'
      - 'invalid access of peer gpu memory over nvlink or a hardware error'
      - 'cuda_?error_?contained\b|gpu requires restart|uncontained (ecc |memory )?error|uncorrectable (memory|remapping) error'
      - 'nvml_?error_?(irq_?issue|corrupted_?inforom|insufficient_?power)|corrupted inforom|inforom is corrupted|insufficient external power'
      - '\bxid:? (48|62|64|74|79|94|95|119|120|140)\b|gpu (has fallen|fell) off|gpu reset (is )?required'
      - 'cuda.{0,80}(error code|\(code)[ :=(]{1,3}(214|220|226)\b|cuda ?(runtime |driver )?(error|failure)[ :=(]{1,3}(214|220|226)\b(?!\.\d)'
      - 'nvrm: xid .{0,40}: (14[4-9]|150), .{0,40} fatal\b'
      - 'gsp (rpc )?timeout|timeout .{0,30}rpc .{0,30}gsp|nvrm: .{0,60}(heartbeat timed out|gpu lost|unrecover)|xidcriticalerror|nvrm: xid .{0,40}: (63|92|154),'
      - 'sxid .{0,40}, fatal|error_?device_?(lost|removed)|cuda error: ecc error|row remapping failure|d3cold to d0, device inaccessible|nvidia-modeset: error: gpu|amdgpu: .{0,60}gpu reset|gpu recovery action'
      - 'caused by previous xid (48|6[24]|7[49]|9[45]|1[1245]\d)\b|nvidia\.com/gpu. device marked unhealthy'

  - cause: driver
    asserted: true
    match:
      - 'driver version is insufficient|insufficient_?driver'
      - 'driver (on your system )?is too old|found no nvidia driver'
      - 'driver/library version mismatch|system_?driver_?mismatch|librmversionmismatch'
      - 'kernel version [\d.]{3,12} does not match dso version'
      - 'unsupported display driver|forward compatibility was attempted|compat_?not_?supported_?on_?device'
      - 'system not yet initialized|error_?system_?not_?ready'
      - 'compiled with an unsupported toolchain|unsupported_?ptx_?version|unsupported \.version \d'
      - 'requires a newer (cuda |nvidia )?driver|call_?requires_?newer_?driver|not supported in the installed cuda driver'
      - 'ptx jit compiler library not found|jit_?compiler_?not_?found'
      - 'driver is a stub library|error_?stub_?library'
      - 'lib(cuda|nvidia-ml)\.so[.\d]{0,12}(: cannot open| cannot (be )?found|: file too short|: undefined symbol)'
      - '(find|load|open) (dynamic library )?.?lib(cuda|nvidia-ml)\.so'
      - 'nvml shared library not found|nvmlerror_(librarynotfound|drivernotloaded)|driver[ _](is )?not[ _]loaded'
      - 'couldn.t communicate with the nvidia driver'
      - 'cuda driver (library cannot be found|initialization failed)|error at driver init'
      - 'cuda unknown error - this may be due to'
      - 'unsatisfied condition: cuda>=|could not select device driver'
      - 'nvml/rm version mismatch|lib_rm_version_mismatch|nvrm: api mismatch|nvml_error_(library_not_found|driver_not_loaded)'
      - 'device_?not_?licensed|valid grid license|cuda error: integrity checks failed|software_?validity_?not_?established|jit_?compilation_?disabled|ptx jit compilation was disabled'
      - 'error_?mps_?(connection_?failed|rpc_?failure|server_?not_?ready)|mps client failed|mps server is not ready'
      - '(cuda|nvidia|gpu) driver (?!api call|error).{0,40}(too old|is older than|is not (installed|running|sufficient)|(was )?not (found|detected))'
      - 'no (nvidia|cuda) driver|gpu driver library is required|cudasupporterror[:(](?!.{0,100}has compute capability <)|nvcuda\.dll.{0,40}(not|fail)'
      - 'nvidia-container-cli(\.real)?: \w{1,20} error|nvidia probe routine failed|kernel driver does not appear to be running'
      - '(requires?|needs?) (an? )?(nvidia|cuda) driver (version |release )?(>=? ?)?\d|(update|upgrade) your (nvidia |gpu |cuda )driver'
      - 'cuda.{0,80}(error code|\(code)[ :=(]{1,3}(34|35|36|222|802|803|804)\b|cuda ?(runtime |driver )?(error|failure)[ :=(]{1,3}(34|35|36|222|802|803|804)\b(?!\.\d)'
      - 'driver missing function: cu|cuda driver libraries are found but error|numba_cuda_driver .{0,200}is not a valid (file )?path'
      - 'cuda device ini?tiali[sz]ation problem|possibly insufficient driver version|driver version .{0,40}(is insufficient|does not support ptx)'
      - 'cannot find -lcuda\b|undefined symbol: cu(tensormap|getprocaddress|launchkernelex|library)|nvmlerror_functionnotfound|nvmlinit\w{0,5}\(\) internal assert'
      - 'module nvidia not found|invalid runtime name: nvidia|no known gpu vendor found|unresolvable cdi devices nvidia'

  - cause: wrong-arch
    asserted: true
    match:
      - 'no kernel image is available|no_?kernel_?image_?for_?device|no_?binary_?for_?gpu'
      - 'invalid[ _]?device[ _]?function|status_?arch_?mismatch|error: arch mismatch$'
      - 'is not compatible with the current pytorch installation'
      - 'is not defined for option .gpu-name|invalid value for --gpu-architecture|unsupported gpu architecture'
      - '(unknown|unsupported|invalid) (cuda|sm) arch|(invalid|unknown) (gpu )?compute capability|unknown arch name|is not a recognized processor for this target'
      - 'requires \.target sm_|not supported on \.target|ptx .{0,20}does not support \.target|sm version specified by \.target'
      - 'arch conditional mma instruction used without targeting'
      - 'not (supported|implemented) (in|on|for) (this|the current|your) (gpu|(gpu |cuda )?architecture)'
      - 'not supported on (cuda arch|sm_? ?\d|compute capability)'
      - 'min(imum)? (cuda |compute )?capability( supported by this library is|:) \d'
      - '(compute|cuda|device) ?capability.{0,30} (is )?(not supported|unsupported|too (low|old))'
      - 'unsupported (compute|cuda|device) capability|no compiled \w{1,40} for .{0,60}capability'
      - '(requires?|needs?|only (support(s|ed)?|available|works?)|(supported|available) only) .{0,60}(capabilit(y|ies)[ a-z(:>=]{0,20}\d|\d\.\d capability)'
      - '(requires?|needs?|only (support(s|ed)?|available|works?)|(supported|available) only) .{0,40}\b(sm[_ ]?(>= ?)?\d\d|ampere|hopper|blackwell|turing|ada lovelace)'
      - 'capability must be(?! (supplied|specified|given|provided|an? ))|expected .{0,20}\b(is_?)?sm\d[\dx].{0,60} to be true|is for sm\d\d.{0,20}but was built for sm'
      - '(built|compiled) (only )?for (sm_?|compute_|compute capability )\d.{0,60}\b(but|current|running)\b'
      - 'too old to be supported by the triton gpu compiler|(gpu|device|card|\b(rtx|gtx|tesla) ?\w{2,6}|\b\d{4} ?ti|\b[tl]4|\b[vpa]100) does(n.t| not) support (bf16|bfloat16|fp8)'
      - 'no kernel found to launch|unsupported (gpu|architectur(?!es?:? .?(?!sm|gfx|compute)[a-z]{3,30}(\d|for|$))|sm\b|sm_?\d|compute arch)|no supported cuda arch'
      - '(your|this|current) (gpu|device) (architecture )?(is|was) (not supported|too old)|no (engine|kernel)s? .{0,40}for (sm_?\d|this gpu)'
      - '(does not|doesn.t) support (sm_? ?\d|compute capability|this gpu)|generated on an incompatible device'
      - '(sm_?\d{2,3}[af]?|target sm \d{1,3}) is (not supported|unsupported)'
      - 'arch(itecture)?_mismatch|(?<!model )(?<!network )architecture mismatch|feature absent from the device architecture|error_?unsupported_?limit'
      - 'expects? (the )?(arch|architecture|(compute )?capability) .{0,80}(sm_?\d|\d\.\d)|unsupported (\w{1,20} ){1,2}architecture family'
      - '(does not|doesn.t|do not) support .{0,30}((gpu|compute|cuda|device) (capability|arch)|\bcc \d)|capability [\d.]{1,5} is not a validated'
      - '(cannot run|can.t run|not (supported|implemented|available)|only) (on|for) (gpus? (with|of) )?(sm_? ?\d\d|(pre-)?(pascal|volta|turing|ampere|hopper|blackwell)\b)'
      - '(requires?|needs?|only supported on) .{0,30}\b(volta|pascal|[ah]100)\b.{0,20}(gpu|or (newer|later|higher|above))|is for sm_?\d\d.{0,40}got \d'
      - '(no longer supports|dropped support for) this gpu|not (built|compiled) (with support )?for (sm_?\d|this gpu|your gpu|compute)'
      - 'minimum required (cuda|compute) capability|unsupported conversion from (bf16|f8\w{0,8}) to|conversion from/to f8\w{0,8} is only supported'
      - 'cuda.{0,80}(error code|\(code)[ :=(]{1,3}(98|209)\b|cuda ?(runtime |driver )?(error|failure)[ :=(]{1,3}(98|209)\b(?!\.\d)'
      - 'has compute capability < ?\(?\d|capability [\d.]{1,5} is (less|lower) than the minimum|serves compute capability .{1,60}this device is'
      - 'supports? sm_?\d.{0,40} only\W{1,3}(got|found)|codegen targets for sm.{0,80}got sm|compiled for .{0,200}the device is compute capability'
      - '(capability|\bsm_?) ?[\d.]{2,4}\+? (or \w{1,8} )?(is )?required|\bsm_?\d{2,3} kernel is not available|sinks are only supported in flashattention 3'
      - 'cannot select: intrinsic %llvm\.nvvm|tensilelibrary.{0,100}for gpu arch|assertion error .{0,100}arch_major =='
      - 'no device code compatible with|target device or backend do not support|unsupported algorithm on the current device'

  - cause: shm
    match:
      - '(out of|insufficient|unable to allocate|not enough) shared memory ?(\(shm\)|\. please try to raise)'
      - 'unable to (write to|open|resize|mmap) .{0,60}</torch_\w{1,40}>'
      - 'error while (creating|attaching to) shared memory segment|nccl warn call to (posix_fallocate|shm_open) failed'
      - '(failed to extend|no space left|not enough (free )?space|insufficient space|no room).{0,80}/dev/shm'
      - '/dev/shm.{0,120}(no space left|is full|too small|not enough|insufficient)|exceeds /dev/shm size'
      - 'no space left on device: ./(psm_|torch_|sem\.)|(shm_open|shmget|shared memory).{0,80}no space left'
      - 'dataloader worker .{0,30}killed by signal: bus error'
      - '(unable|failed|could ?n.t|cannot) (to )?(initialize|increase|allocate|create|m?map|resize|grow|open|attach( to)?|unlink) (the |an? )?shared (memory (key|pool|segment|region|object|file|mapping)|file mapping)'
      - '(exceeds|not enough|insufficient|out of) .{0,40}/dev/shm|use .?--shm-size|increase (the )?(.?--shm-size|shm.size)'
      - '(insufficient|not enough) (free )?space.{0,200}(--shm-size|--ipc=host)|(shmget|shm_open|posix_fallocate).{0,60}/dev/shm'
      - 'unable to allocate shared memory|/dev/shm.{0,60}(out of space|exhausted|has only \d)'
      - '\b(ran|run|runs|running|are|is) out of shared memory|(increase|raise) (the |your )?shared memory (size|limit)'
      - 'torch_shm_manager|shared memory manager connection|no such file or directory: ./psm_|failed to map shared memory|shared memory \S{1,100}( size \d{1,20})? failed'
      - 'unable to resize file .{0,60}no space left|interprocess_exception.{0,60}no space left|cannot allocate memory: ./dev/shm|bus error encountered in .{0,20}worker'
    unless: ['too many open files']

  - cause: shm
    match: ['no space left on device']
    within: ['multiprocessing/(synchronize|shared_memory|heap)\.py']

  - cause: cuda-fault
    match:
      - 'illegal (memory access|instruction) was encountered|illegal memory access|error_?illegal_?(address|instruction)'
      - 'device-side assert triggered|cuda_?error_?assert\b|thread: \[\d{1,5}, ?\d{1,5}, ?\d{1,5}\].{0,4}assertion'
      - '(cuda|triton|cudnn|gpuassert|hip error).{0,120}misaligned[ _]?address'
      - '(unspecified|kernel) launch failure|cuda_?error_?launch_?(failed|failure|timeout)|launch timed out and was terminated'
      - 'hardware[ _]?stack[ _]?error|cuda_?error_?invalid_?(pc|address_?space)\b|cuda error: invalid program counter'
      - 'operation not supported on global/shared address space'
      - 'invalid __(global|shared|local)__ (read|write|atomic)|warp (illegal|out.of.range|misaligned) '
      - 'nvrm: xid .{0,40}: (13|31|43|109),'
      - 'cuda_?error_?(prior_?launch_?failure|tensor_?memory_?leak)|tensor memory not completely freed|invalid program counter'
      - 'misaligned_?address|an? illegal (address|instruction) was|(cuda|gpu).{0,60}illegal (address|instruction)|device[- ]side assert(ion)? (was )?(triggered|failed)'
      - 'memory access fault by gpu|warp assert|lane user stack overflow|\bxid:? (13|31|43)\b'
      - 'assertion .{1,3}(index >= -sizes|srcindex < srcselectdimsize|(t|cur_target) >= 0 && \w{1,10} < n_classes|idx_dim >= 0 && idx_dim < index_size)'
      - 'hsa_status_error_(memory_aperture_violation|memory_fault|exception|illegal_instruction)|hw exception by gpu|gpu_event_mgr.{0,20}unexpected event status'
      - 'cuda.{0,80}(error code|\(code)[ :=(]{1,3}(700|702|710|71[4-9])\b|cuda ?(runtime |driver )?(error|failure)[ :=(]{1,3}(700|702|710|71[4-9])\b(?!\.\d)'

  - cause: host-oom
    match:
      - 'defaultcpuallocator: (can.t allocate|not enough) memory|posix_memalign.{0,60} 12 vs 0'
      - 'node running low on memory|killed due to memory pressure|rayoutofmemoryerror|ray\.exceptions\.outofmemoryerror'
      - 'oom when allocating .{0,200}(by allocator (mkl)?cpu|device:cpu:\d)|device:cpu:\d\}\} (oom|failed to allocate)'
      - 'oom[-_]kill( event|:constraint)|oomkilled|out of memory: kill(ed)? process|memory cgroup out of memory'
      - 'host_allocation_failed|(cudahostalloc|cudamallochost|cumemhostalloc|cumemallochost).{0,100}out.of.memory'
      - '(failed|unable|cannot|could not) (to )?alloc(ate)? .{0,40}\b(host|pinned|cpu) (memory|buffer)|out of host memory'
      - 'failed to alloc \d{1,20} bytes on host|failed to (cuda host alloc|malloc) \d|allocator \((\w{1,10}_host_bfc|(mkl)?cpu)\) ran out of memory'
      - 'available memory on node .{0,100}is less than|(not enough|insufficient|out of) (free )?(cpu memory|system memory|host memory|ram\b)'
      - 'killed by (the )?oom.killer|invoked oom-killer'
      - 'exceeded (job|step) memory limit(?! at some point)|\b(job|step|stepid=) ?[\w.+]{1,30} exceeded (virtual )?memory limit|\boom killed\b'
      - 'srun: error: .{0,100}: out of memory$|state[:=] ?out_of_memory|term_memlimit|pbs: job killed: v?mem .{0,40}exceeded limit'
      - 'low on resource: \[?memory|node had condition: \[memorypressure|system oom encountered|container init was oom-killed'
      - 'memory on the node .{0,500}exceeds the memory usage threshold|ray killed this worker|failed due to oom\. there are'
      - 'more than \d{1,3}% of the memory on node'
      - 'exceeded \d{1,3}% memory budget|requires more system memory|too large swap space|using all available ram|tokenizing data.{0,12}out of memory|not enough memory resources'
      - '(killed|terminated).{0,40}exceeding memory limit|objectstorefullerror|sigkill.{0,30}out of memory|large alloc \d{1,20} bytes == \(nil\)'
    # Ray lists the OOM killer among its guesses whenever a worker dies.
    unless: ['potential root causes']

  - cause: cuda-oom
    match:
      - '(cuda|gpu|hip|triton|cublas|cudnn|cupy|nvml|vram).{0,200}out[ _]?of[ _]?memory\b'
      - 'out of (gpu|device|cuda|video) memory|(not enough|insufficient) (free )?(gpu memory|device memory|vram)'
      - '(torch|cuda|memory)\.outofmemoryerror|cudaerrormemoryallocation|cudamalloc\w{0,10} failed'
      - 'out of memory (allocating|to allocate|while trying to allocate|on device|\. tried to allocate) ?[\d(]'
      - 'failed to cuda [cm]alloc|resource[ _]?exhausted(error)?: .{0,200}(out of memory|failed to allocate|\boom\b)|oom when allocating'
      - 'dst tensor is not initialized|ran out of memory (trying to allocate|in memory space)'
      - '(cudnn|cusolver|cusparse|curand|cufft)\w{0,30}alloc(ation)?_?failed|outofgpumemoryerror'
      - 'rmm.{0,200}(maximum pool size exceeded|out_of_memory)|bad_alloc: (out_of_memory|cuda error)'
      - '(parallel_for|transform|reduce|sort) failed: out of memory'
      - 'no available memory for the cache blocks|larger than the available kv cache memory'
      - 'number of tokens that can be stored in kv cache|free memory on device .{0,80}is less than desired'
      - 'not enough memory\. please try to increase --mem-fraction-static'
      - 'nvml_success == .{0,80}cudacachingallocator'
      - 'failed to allocate memory for requested buffer|cuda::error.{0,200}out of memory|error_?out_?of_?device_?memory'
      - '(failed|unable|cannot|could not) (to )?allocate .{0,60}(on (the )?(gpu|device)|from device|(gpu|device|cuda\d{0,2}) (memory|buffer))'
      - 'out of memory error on gpu|requested amount of gpu memory .{0,40}could not be allocated|resourceexhaustederror:.{0,200}memory|(statusor access|(xla|jax)runtimeerror): resource_exhausted(?!.{0,200}(shared mem|space left))'
      - '\b(cumem|cuda|cuarray|cuctx|cumodule|cudevice|custream)\w{0,30}(\(.{0,100}\))? (failed|returned).{0,20}out.of.memory'
      - '(failed|unable|cannot|can.t|could not) (to )?(m|re)?alloc(ate)? .{0,40}\b(gpu|device|cuda|video) (memory|ram)|allocating <= available failed'
      - '(gpu|device|cuda) (memory )?(allocation (has )?failed|memory (is )?exhausted)|error allocating .{0,40}(device|gpu) memory|\b(cuda|gpu) oom\b'
      - 'out of memory.{0,60}\bon (the )?(gpu|cuda|device)|out of memory while (warming up|capturing)|free memory on device .{0,80}is less than'
      - '(cublas|cusolver|cusparse|cudnn|cufft).{0,100}(resource )?allocation failed|cusparse_status_insufficient_resources|(cutensor|cudss)_status_alloc_failed'
      - '(no|not enough|insufficient) (available |free )?(gpu )?memory (available |left )?for (the )?kv.cache'
      - 'memory capacity is unbalanced|make sure you have enough gpu ram|no executable batch size found'
      - 'can.t reduce memory use below|arguments \(\d{1,20}\) exceeds the base limit|bytes for new constant|memory of devices .{0,60}not free after|offload the whole model to the disk'
      - 'cuda.{0,80}(error code|\(code)[ :=(]{1,3}(2)\b|cuda ?(runtime |driver )?(error|failure)[ :=(]{1,3}(2)\b(?!\.\d)'

  - cause: host-oom
    match:
      - '(^|\W)(_?array|arrow)?memoryerror(:|$)|std::bad_alloc|: bad allocation$|\benomem\b'
      - 'cannot allocate memory($|[^ ]| (?!in static tls))|unable to allocate [\d.]{1,8} [kmgtpe]ib for an array'
      - 'killed signal terminated program|virtual memory exhausted|memory allocation of \d{1,20} bytes failed'
      - '\[errno 12\]|llvm error: out of memory|(cc1plus|cicc|ptxas|(fatal|catastrophic) error).{0,12}(out of memory|memory allocation failure)'
      - '\b(m|re|c)alloc of size \d{1,20} failed|paging file is too small|internal compiler error: killed|ld terminated with signal 9'
      - 'openblas.{0,40}memory allocation|\(insufficient memory\)|insufficient memory\W{1,3}failed to allocate|alloc\.cpp.{0,60}failed to allocate|java\.lang\.outofmemoryerror|mkl.{0,40}(not enough|insufficient) memory'
    # InfiniBand says so when it may not lock more memory.
    unless: ['\bibv_']

  - cause: disk-full
    symptom: true
    match:
      - 'no space left on device|disk quota exceeded|\benospc\b|storagefull'
      - '(not enough|insufficient|out of) (free )?(disk space|space on (the )?disk)|disk (is )?full'
      - 'pytorchstreamwriter failed writing file|no usable temporary directory found'
      - '\[errno (28|122)\]|\(os error (28|112|122)\)|\bedquot\b|\[winerror 112\]|errno = (28|122)\b'
      - '(not enough|insufficient|no) (free |available )?(space (left |available )?(on|in) (the )?(disk|device|drive|file ?system|volume|/)|storage(?!\)| [a-z]{1,20}s\b))|don.t have enough free space'
      - '(file ?system|volume|storage) is full|oserror: \d{1,20} requested and \d{1,20} written|wrote (only \d{1,20} of|\d{1,20} blocks instead of)|out of space (in|on) /|inline_container.{0,40}unexpected pos \d'
      - 'outofdiskerror[:(]|disk.s utilization is over capacity|low on resource: \[?(ephemeral-storage|inodes)|node had condition: \[diskpressure'
      - 'exceeded its local ephemeral storage limit|ephemeral local storage usage exceeds|usage of emptydir volume .{0,100}exceeds the limit'
      - 'is over \d{1,3}% full, available space|basic_ios::clear: iostream error|filestream\.write incomplete'
    unless: ['inotify|file watchers']

  - cause: auth
    match:
      - '\b40[13]:? (client error|unauthorized|forbidden)'
      - '(http( error)?|status([ _]?code)?|(error|response) code|returned error)[ :=]{1,3}40[13]\b|error occurred \(40[13]\)'
      - 'gatedrepoerror[:(]|access (denied to )?(a )?gated repo|is a gated (dataset|model)|be authenticated to access'
      - 'localtokennotfounderror[:(]|token is required .{0,40}no token found|invalid (user|access|api) token'
      - '(hf|hub|auth|access|api)[ _]token (is |must be )(required|missing|not set|specified|set)|token must be specified for'
      - 'no valid (hugging ?face|hf|auth|access|api) token|token seems invalid|token (.{1,30} )?(is|has) expired'
      - '(invalid|incorrect|missing|no) api[ _-]key|api[ _-]key (is )?(missing|invalid|not (configured|valid))|api_key client option must be set'
      - 'authenticationerror[:(]|auth(entication|orization) (failed|required|error)|(invalid|bad) (credentials|username or password)'
      - 'unable to locate credentials|default credentials were not found|\((accessdenied|invalidaccesskeyid|expiredtoken)\)'
      - 'could not read username for|permission denied \(publickey|pull access denied'
      - '<response \[40[13]\]>|\berror[ :]{1,2}40[13]\b|(error|status|forbidden|unauthorized) \(40[13]\)|code.?[=:] ?40[13]\b|statuscode\.unauthenticated'
      - '(do not|don.t|does not) have (permission to access|the (rights|required permissions) to|(\S{1,40} )?access to (the|this) (repo|model|dataset|resource|google))|not authorized to|(must|need to|or) be (logged|signed) in'
      - '(access to model .{0,200}|repo.{0,200}) is (restricted|gated)|could not find kaggle\.json|(could not|cannot) automatically determine credentials'
      - '\b407:? proxy authentication|\b40[13], message=|<code>(accessdenied|invalidaccesskeyid|expiredtoken|signaturedoesnotmatch)<'
      - '\((signaturedoesnotmatch|invalidtoken|invalidclienttokenid|unrecognizedclientexception)\)|(no|partial|default)credentialserror[:(]'
      - 'statuscode\.permission_denied|unauthenticatederror[:(]|\bunauthenticated: |anonymous caller does not have|openai\.permissiondeniederror'
      - '(invalid|expired|revoked) (hf |hugging ?face |auth |bearer |oauth )token|invalid token passed|unauthorized: (authentication|access|incorrect)'
      - '(hf_token|hugging_face_hub_token).{0,30}(not set|is missing|is required|not found|is invalid)|awaiting a review from the repo|request to access .{0,200}has been rejected'
      - 'must use your personal account token|must provide (an api_key|a token) .{0,80}log(ged)? ?in|no oidc id token is available'
      - 'remote: (denied .{0,200}forbidden|permission to \S{1,200} denied|write access to repository not granted|http basic: access denied)'
      - 'illegal header value b.bearer .$|requested access to the resource is denied|cannot retrieve the public link|is private or gated so|^permissionerror: (access denied|forbidden)|\binvalid_grant\b|aws error access_denied|api key must be \d'
    unless:
      - &loopback '(host=.|host |//|to |tcp |\(.)(localhost|127\.0\.[01]\.1|0\.0\.0\.0|\[?::1\]?|testserver)(?![\w.])'
      - 'rate limit'
      # CUDA numbers some of its errors as HTTP does.
      - &cuda-code '\b(cuda|nccl|cu(mem|ctx|module|library|launch|stream|graph|multicast))\w{0,30}(\(.{0,100}\))?:? ((runtime|driver|api|call|failed|with|returned|error|failure|status|code)\W{1,3}){1,5}(40[13]|500)\b|cuda_?error_?(illegal_?state|symbol_?not_?found)|cannot be performed in the present state'

  - cause: cuda-oom
    symptom: true
    match:
      - 'cublas_?(status_?)?alloc_?failed|cublas.{0,20}not_initialized.{0,30}cublascreate|create (cublas|cudnn) handle|create cusolverdn instance|when calling .cu(blas|solverdn|sparse)create\('
      - '^error: out of memory$'

  - cause: cuda-fault
    symptom: true
    match:
      - '(cublas|cudnn|cusolver|cusparse)_?(status_?)?(execution_?failed|mapping_?error)|the gpu program failed to execute'
      - 'cufft_?exec_?failed|curand_status_(launch|preexisting)_failure|access to gpu memory space failed'
      - 'gpu sync failed'

  - cause: driver
    symptom: true
    asserted: true
    match:
      - 'unexpected error from cudagetdevicecount|failed call to cuinit|call to cuinit results in'
      - 'no (cuda|rocm)-capable device is detected|(cuda|hip)_?error_?no_?device|no (cuda|hip) gpus are available|no visible gpu devices'
      - 'device(\(s\) is/are|s are) busy or unavailable|error_?devices?_?unavailable'
      # Triton brings its own assembler, whose output an older driver rejects.
      - 'triton error .{0,10}device kernel image is invalid'
      - '(cuda( driver)?|nvml) (failed to initialize|initialization (error|failure))|(failed|unable) to initialize (nvml|cuda)|nvidia-smi has failed'
      - 'cuda_?error_?(initialization_?error|startup_?failure)|startup failure in cuda runtime'
      - 'cuda (runtime )?error.{0,10}: initialization error|cuinit.{0,20}(failed|error)|failed to infer device type|\b0 active drivers'
      - 'no (nvidia |cuda |cuda-capable )(gpus?|devices?) ((is|are|was|were) )?(found|detected|available)|no (gpus?|gpu devices?) ((is|are|was|were) )?(found|detected)'
      - 'no supported devices found for platform cuda|no platforms that are instances of gpu|processgroupnccl is only supported with gpus'
      - 'deserialize object on a cuda device but torch\.cuda\.is_available'
      - 'requires cuda\W{1,3}no gpu (is )?available|failed initializing streamexecutor for cuda device|no nvidia gpu device is present|cannot find working devices in this configuration'
      - 'cuda backend failed to initialize(?!: found cu(dnn|blas|fft|solver|sparse|pti))|backend .cuda. failed to initialize|rock module is not loaded'
      - 'no cuda runtime is found|^assertionerror: .{0,60}(requires cuda\.?$|(cuda|gpu) (is )?(not available|unavailable))'
      - '^no devices were found|not able to use gpu|accelerator device when none is available|gpu is required to|no supported gpu backend|torch\.cuda\.is_available\(\)\W{1,3}(is |returned )?false|cuda_error_not_initialized: init'

  # A write to a mapped file that cannot grow.
  - cause: shm
    symptom: true
    match: ['^(fatal python error: )?bus error( \(core dumped\))?$|signal 7 \(sigbus\)|caught signal 7 \(bus error|terminated with signal sigbus']

  - cause: wrong-arch
    symptom: true
    match: ['device kernel image is invalid|ptx jit compilation failed|cuda_?error_?invalid_?((kernel_?)?image|source|ptx)']

  # Launchers stop their workers with SIGTERM, so a SIGKILL that they report came from the kernel.
  - cause: host-oom
    symptom: true
    match:
      - 'dataloader worker .{0,30}killed by signal: killed|signal 9 \(sigkill\) received by pid'
      - 'process \d{1,4} terminated with signal sigkill|exits with return code = -9\b|failed \(exitcode: -9\) local_rank|is dead.{0,10}exit code: -9\b|command terminated by signal 9\b'
      - '^killed$|: line \d{1,6}: {1,8}\d{1,8} killed\b|make(\[\d\])?: .{0,500} error 137$|exit codes of the workers are .sigkill'
      - 'allocation of \d{1,20} exceeds \d{1,3}% of (free )?system memory'

  - cause: port-in-use
    match:
      - 'address (already |is already )?in use|\beaddrinuse\b|only one usage of each socket address'
      - 'port.{0,30} (is|was|are) (already )?(in use|allocated|taken|occupied)|(port.{0,8}|:\d{2,5}.?) already in use'
      - 'cannot find empty port|failed to bind to address .{0,60}grpc'
      - '\[(errno|winerror) (48|98|10048)\]|\(os error (98|10048)\)|\baddrinuse\b|wsaeaddrinuse'
      - '(?<!serial )port \d{1,5} .{0,20}(is (not available|unavailable|busy|not free)|(already )?(being )?used by)|could not bind to port \d{1,5}.{0,20}in use'
      - '(\b|_)port at \d{2,5} is (not available|(already )?(in use|used by))'

  # These give no reason, and a taken port is the usual one.
  - cause: port-in-use
    symptom: true
    match:
      - 'server socket has failed to listen on any|(unable|failed|could ?n.t|cannot) (to )?(bind|listen) .{0,60}(:|port:? )\d{4,5}\b|could not bind socket to random port'
      - 'no address added out of total|(failed to|could not) start (the )?grpc server|no (available|free|open) ports? (found|in|between)|\bport (\d{2,5} )?conflict'
    unless: ['permission denied|\beacces\b|cannot assign|eaddrnotavail|not supported|too many open files']

  - cause: network
    match:
      - 'temporary failure (in name resolution|resolving)|name or service not known|nodename nor servname'
      - 'no address associated with hostname|getaddrinfo (failed|eai_again|enotfound)|nameresolutionerror[:(]|dns (error|resolution failed)'
      - 'name resolution fail|failed to lookup address|\beai_again\b'
      - '(could not|couldn.t|unable to|failed to) resolve (host|proxy|.[\w.-]{1,100}. \()|no such host'
      - 'network is (unreachable|down)|no route to host'
      - '\b(408|429|50[0234]|52\d):? ((client|server) error|too many requests|bad gateway|gateway time|service (temporarily )?unavailable)'
      - '(http( error)?|response code|returned error)[ :=]{1,3}(429|50[0234])\b|server error .50[0234] |too many (429|50[0234]) error responses'
      - 'ratelimiterror[:(]|rate limit (exceeded|reached|your)|toomanyrequests'
      - 'connectionpool\(host=.{0,300}(max retries exceeded|timed out)|cannot connect to host \w'
      - 'unable to establish ssl connection|connecttimeout(error)?([:(]|.>|$)|handshake (operation )?time(d )?out|proxyerror[:(]|(cannot|unable to) connect to proxy'
      - 'eof occurred in violation of protocol|unexpected_eof_while_reading|ssl(eof|zeroreturn)error[:(]|decryption.failed.or.bad.record.mac'
      - 'urlopen error (\[errno (60|104|110)\]|timed out)|retrieval incomplete: got only'
      - 'could not connect to the endpoint url|(connect|read) timeout on endpoint url'
      - 'curl: \((6|7|18|28|35|52|56|92)\)|rpc failed; curl|failed to connect to \S{1,100} port \d|dial tcp .{0,100}i/o timeout'
      - 'cas service error|error sending request for url|error while downloading from https?:|condahttperror'
      - 'consistency check failed: file should be of size'
      - '\b(ehostunreach|enetunreach|enetdown|ehostdown)\b|host is (unreachable|down)|\[(errno|winerror) (-[235]|10[01]|11[23]|1100[124])\]'
      - 'clientconnectordnserror|clientproxyconnectionerror|clienthttpproxyerror|tunnel connection failed: 5|endpointconnectionerror'
      - '\b(408|429|50[0234]), message=.{0,200}url=|(client|server) error .(408|429|52\d) |\b500:? internal server error for url'
      - '\((slowdown|throttling\w{0,10}|requesttimeout|serviceunavailable|internalerror|50[0234])\) when calling'
      - 'xetdownloaderror[:(]|inferencetimeouterror[:(]|overloadederror[:(]|distant resource does not seem to be on|error occurred while downloading using .hf_transfer'
      - '(retriev|download|fetch)\w{0,3}.{0,30}(: |status( code)?[ :=]{1,2})(429|50[234])$'
      - 'url fetch failure on .{0,300}(timed out|: 5\d\d)|gnutls(_handshake\(\) failed| recv error)|ssl_error_syscall|tls connection was non-properly terminated'
    unless: &not-the-network
      - *loopback
      - '\b(40[0245]|410|422):? (client error|not found|bad request|gone)|http error (40[0245]|410|422)'
      - 'outgoing traffic has been disabled|offline ?mode ?is ?enabled'
      - 'certificate.verify.failed'
      - *cuda-code
      - 'nccl (error|warn)|gloo[/:]|c10d|tcpstore|dist(network|store|backend)error|socketstartconnect|socketprogress'

  - cause: nccl
    symptom: true
    match:
      - '[nr]ccl (error|failure)\b|nccl_error_\w|nccl(unhandledcuda|system|internal|remote)error\b'
      - 'nccl.{0,200}invalid usage|\bnccl_?invalid_?(usage|argument)\b|duplicate gpu detected|corrupted comm object'
      - 'nccl operation .{0,200}failed|nccl(allreduce|comminitrank|allgather|broadcast|groupend)\w{0,10}(\(.{0,200}\))? failed'
      - 'nccl communicator was aborted|setting up nccl communicator|nccl operations have failed or timed out'
      - 'watchdog caught collective|detected by watchdog at work|watchdog (thread terminated with exception|got stuck)'
      - 'nccl warn .{0,120}(failed( ?: |$| with| while)|failed to execute|completed with error|port error|connection (closed|refused|reset)|got completion|cuda failure|timed out)'
      - 'dist(backend|store|network)error:|timed out initializing process group|monitoredbarrier( in \d|, but)'
      - 'gloo/.{0,100}(connection (closed|reset|refused)|timed out|read error|connect timeout)|gloo connectfullmesh failed'
      - 'client socket has (timed out|failed to connect)|rendezvous(timeout|connection)error(:|$)'
      - 'nccl warn .{0,120}(\btimeout\b|no socket interface)|nccl.{0,60}(unhandled (system|cuda) error|remote process exited)'
      - 'rendezvous(closed|state)error(:|$)|failed to (meet|join|complete) (the )?rendezvous|rendezvous.{0,60}timed out|connection to the c10d store has failed'
      - 'timed out after \d{1,6} seconds waiting for clients|wait timeout after \d{1,10}ms, keys|timed out waiting \d{1,10}ms for (send|recv)'
      - '(tcpstore|c10d).{0,100}(timed out|broken pipe|connection (reset|was likely closed)|(recv|send)\w{1,5} failed)|gloo/.{0,100}(broken pipe|socket (unexpectedly )?closed)'
      - '(deadline_exceeded|unavailable|aborted).{0,100}(barrier|coordination|heartbeat)|coordination service.{0,100}(deadline_exceeded|unavailable)|collective ops is aborted'
      - 'timeout at nccl work|\bnccl timeout after \d|nccl.{0,40}(operation|collective|communicator|work).{0,40}(timed out|aborted)|collective (operation )?timed out'
      - 'failed to pass monitoredbarrier|processgroupnccl.{0,100}(heartbeat|dump signal|taking the entire process down)'
      - 'runtimeerror: (socket|wait) timeout$|error waiting on exit barrier|timeout waiting for key: '
      - 'termination timeout for .{0,200}exceeded|waiting for .{0,200}clique.{0,200}may be stuck|gloo/transport/.{0,100}(unable to find|error|failed)'
      - 'nccl communicator encountered error|mismatch between collectives on ranks|c10::dist(backend|network|store)error|net/ib.{0,5}got completion'
      - 'possible application crash on rank|horovod has been shut down|deepep error: .{0,20}timeout|socketstartconnect: .{0,80}failed'
    unless: ['server socket has failed']

  # These name no host, so the other end may be a server of the test's own that died.
  - cause: network
    symptom: true
    match:
      - 'connection (reset by peer|aborted|broken|timed out)|connectionreseterror[:(]|remote end closed connection'
      - 'read (operation )?timed out|(read|write)timeout(error)?([:(]|$)|(httpx|httpcore)\.(read|write)error'
      - 'incompleteread[:(]|chunkedencodingerror[:(]|clientpayloaderror:|peer closed connection without|server ?disconnected'
      - 'couldn.t (connect to|reach) (server at )?.?(https?:|[\w/.-]{1,200}. on the hub)|(check|make sure) your (internet )?connection'
      - 'the remote end hung up unexpectedly|fatal: early eof'
      - 'fstimeouterror|(server|socket)timeouterror|socket\.timeout:|\beconnreset\b|\betimedout\b|\bi/o timeout'
      - '\[(winerror|errno) 100(5[0134]|6[045])\]|did not properly respond after a period|forcibly closed by the remote host|\[errno 60\] operation timed out'
      - '(httpx|httpcore|h2)\.(\w{1,12}\.)?(remote)?protocolerror.{0,10}(connectionterminated|streamreset)|invalidchunklength[:(]'
      - '(httpx|httpcore)\.(networkerror|closeerror|timeoutexception|pooltimeout)|(client)?connection(timeout|aborted)error[:(]|apitimeouterror[:(]|\beconnaborted\b'
      - 'download.{0,60}\btimed[- ]out|due to (a )?network (error|issue|problem)|couldn.t reach the hugging face hub'
      - 'error downloading \S{1,100}\.(gz|zip|tar|tgz)$|downloaded bytes did not match|daily quota of the file|wandb.{0,30}(network error|initialization has timed out)'
      - 'maxretryerror: |download failure for https?:|(unable|failed) to connect to the hugging ?face hub|serviceunavailable: 503|too many failures in parallel'
      - 'record layer failure|too many users have viewed or downloaded|requests\.exceptions\.timeout:|connectionerror: network (error|failure)'
    unless: *not-the-network

  # These give no reason, so any other reason in the chain is believed.
  - cause: network
    symptom: true
    match: ['(failed|error|unable|could not|couldn.t) (to |while |when )?(download|fetch)(ing)? (the )?(url |file |from )?.?https?://']
    unless:
      - *loopback
      - '\b4\d\d\b|not found|offline|certificate|checksum|mismatch|corrupt|invalid|unsupported|permission|no such file'
      - '^(assertion|attribute|index|key|name|type|value|import|modulenotfound)error'

# A failure that says no more than that another process died or never answered. Its cause is in the output.
deaths:
  - 'calledprocesserror|timeoutexpired|returned non-zero exit|non-?zero (exit|return)|systemexit: (?!0$)'
  - 'process(exited|raised)exception|childfailederror|brokenprocesspool|rayactorerror|actor(died|unavailable)error|(node|owner|localraylet)diederror|killedworker|workercrashederror|signalexception'
  - 'engine core initialization failed|engine ?(core )?(process )?(failed to start|encountered an issue)|enginedeaderror|see (root cause|stack trace)'
  - '(process|proc|worker|server|child|engine|rank|actor|subprocess|command|script|job)e?s?\b.{0,80}\b(died|dead|crashed|exited|terminated|killed)\b'
  - '(process|proc|worker|server|child|subprocess|command|script)( \S{1,200})? (initialization )?(has )?failed'
  - '(server|engine|worker|service).{0,60}((failed to|did not|didn.t|never|could not) (start|come|came|become|became|respond)|not (ready|healthy|up\b))'
  - '(timed out|timeout) .{0,30}waiting for .{0,30}(server|engine|worker|process)|rpc call to .{0,60}timed out'
  - '(exit ?(code|status)|return ?code)[ :=]{1,3}-?[1-9]|failed with (exit |return )?(code|status)|(with|by) signal:? (sig|\d)'
  - 'connection refused|connectionrefusederror|all connection attempts failed|apiconnectionerror|connect call failed'
  - '(connect|server error).{0,120}(localhost|127\.0\.0\.1|0\.0\.0\.0)|internalservererror:'
  - 'failed when called with args'
  - '^(eoferror|brokenpipeerror|_?queue\.empty|keyboardinterrupt|[\w.]{0,40}cancellederror|runtimeerror: cancelled)\b'
  - '^failed: timeout|error building extension|ninja: build stopped'
  # These libraries log what went wrong and raise only a status.
  - '(cudnn|cublas|cusolver)_?status_?(internal_?error|not_?initialized)|failed to get convolution algorithm'
  - 'errors_impl\.(internal|unknown)error:|(xla|jax)runtimeerror: (internal|unknown|failed_precondition):|blas \w{1,20} launch failed'
  - '^runtimeerror: (internal|unknown): |failed to materialize symbols'
  - 'dnn library (initialization failed|is not found)|cuda error: unknown error|due to a previous error during capture|(unable to|could not) initialize backend .cuda'

# The same, in the values that a failed `assert` shows.
failed_exits:
  - 'where -?[1-9]\d{0,4} = .{0,1000}(\.(returncode|exitcode|exit_code|ret)$|\b(wait|poll|call|system|waitpid)\b)'
  - 'where -?[1-9]\d{0,4} = (completedprocess|<popen|<\w{0,20}process)|assert (-(6|9|11|15)|13[479]) == 0$'

# Warnings and notes. They are harmless, unless they are the last thing that a process said.
quiet:
  - '^(.{0,120}?[ \[|(:])?(\w{0,40}warning|warn|info|debug)([ \]:|]|$)'
  - '^(\[[a-z]{1,10}\d{0,4}\]:)?\[?[iw]\d{0,4} |^[\d :.-]{10,30}: [iw] '

# Harmless anywhere: the program says that it goes on.
carried_on:
  - &retrying 'retrying|will retry|retry \d|retry in |trying (again|another|port|to resume)|attempt \d{1,3}(/| of )'
  - 'falling back|fall(s)? back to|\bignor(ed|ing)\b|\bskipp(ed|ing)\b|\brecovered\b|cannot use fa version'

never_harmless:
  - 'nccl warn|userwarning: cuda initialization|is not compatible with the current pytorch|not a recognized processor|ignoring (visible )?gpu device|op_requires failed'
  - 'op_kernel\.cc.{0,10}resource.exhausted|server socket has failed to (bind|listen)|client socket has (timed out|failed to connect to any)|c10d. (recv|send)\w{1,5} failed'
  - 'retry\(total=0|giving up|attempt (\d{1,3})(/| of )\1\b|^w: failed to fetch'

# As the last words of a test that timed out, these show what it was waiting for.
retrying: [*retrying]

# After one of these, an earlier transient error is not what ended the process.
moved_on:
  - *retrying
  - 'segmentation fault|\brecovered\b'
