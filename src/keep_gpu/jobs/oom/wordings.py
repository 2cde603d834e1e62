"""How libraries say that a GPU's memory ran out, and what else is said around that.

The patterns are for a transcript, which has no white space. Every gap in them is bounded, so
that a search takes linear time. Where wordings overlap the first counts, which is why some take in
the beginning of an "out of memory" that would otherwise be read as an error of its own.
"""

from enum import Enum, auto

from keep_gpu.jobs.oom.transcript import pattern


class Kind(Enum):
    ERROR = auto()
    FATAL = auto()  # it comes with an exception, though that may be many lines away
    RETRY = auto()  # the library tries again, and often succeeds
    STATUS = auto()  # the runtime's own words, which it also uses for pinned host memory
    BARE = auto()  # any program may say it, so its message must also name a GPU


# A program's own words for a GPU whose memory is too small.
_VRAM = r"(?:VRAM|(?:GPU(?:'s)?|CUDA|video|graphics) (?:video)? (?:memory|RAM))"
_SOME_VRAM = rf"(?:the|your)? (?:free|available|total)? {_VRAM}(?! bandwidth| clock)"
_AMOUNT = r"[\d.]{1,8} [GM]i?B"
_NEEDS_VRAM = rf"(?:needs?|requires?) (?:at least)? {_AMOUNT} (?:of)? {_SOME_VRAM}"
_TOO_SMALL = "(?i:{})".format(
    "|".join(
        (
            rf"(?:not|n't) (?:have)? enough (?:{_SOME_VRAM}|(?:free)? memory on (?:the)? GPU)",
            rf"(?:insufficient|too little) (?:{_SOME_VRAM}|(?:free)? memory on (?:the)? GPU)",
            r"GPU \d{0,3} (?:does (?:not|n't) have enough|has insufficient) (?:free)? memory",
            rf"{_VRAM} (?:\(.{{1,20}}?\))? (?:is|was)?"
            r"(?:too (?:small|low)|insufficient|not (?:enough|sufficient)|exhausted)",
            rf"(?<!not)(?<!n't) exceeds? {_SOME_VRAM}",
            rf"(?:too (?:large|big) for|(?:not|n't) fit (?:in|into)) {_SOME_VRAM}",
            rf"(?:ran|is|(?<![a-z])|(?-i:(?=O))) out of {_SOME_VRAM}",  # not "may run", "layout"
            rf"(?:needs?|requires?) more {_VRAM} .{{0,20}}? than",
            rf"{_NEEDS_VRAM} .{{0,40}}? only",
        )
    )
)
_CARRIES_ON = r"(?i:falling back|retrying|[,;] (?:so)? (?:offloading|skipping|switching|using))"
_SUPPOSING = r"(?:[Ii]f|[Ww]hen) (?:(?:you|the|it)[a-zA-Z]{0,30}?)?"
_REMARK = r"(?:INFO|DEBUG|Note|Tip|Hint|SKIPPED \(|\[[IW]\])[]:-]? (?:root:)?"

_TABLE = (
    # PyTorch's allocators: native, cudaMallocAsync (whole, or cut short), expandable segments
    (Kind.ERROR, r"(?:CUDA|HIP) out of memory"),
    (Kind.ERROR, r"Allocation on device \d{0,3}.? would exceed allowed memory(?:\. \(out of)?"),
    (Kind.ERROR, r"Allocation on device$"),
    (Kind.ERROR, r"Error: Allocation on device(?! \d{0,3}.? would)"),
    (Kind.ERROR, r"!handles_\.at\(i\) INTERNAL ASSERT FAILED"),
    (Kind.RETRY, r"memory (?:allocation|mapping) failed with OOM on device"),
    (Kind.RETRY, r"Plan failed with an? OutOfMemoryError: (?:CUDA|HIP) out of memory"),
    # accelerate, once every batch size has run out
    (Kind.ERROR, r"No executable batch size found"),
    # TensorFlow, JAX and XLA
    (Kind.FATAL, r"OOM when allocating tensor(?!.{0,200}?(?:CPU:\d+ by|allocator \w{3,4}_host))"),
    (Kind.FATAL, r"failed to allocate memory (?:\[Op:|\[\[)"),
    (Kind.ERROR, r"(?:ExhaustedError|EXHAUSTED|exhausted):.{0,200}? failed to allocate memory"),
    (Kind.ERROR, r"(?:EXHAUSTED|exhausted): Out of memory(?! allocating)"),  # the CPU's says that
    (Kind.ERROR, r"Out of memory while trying to allocate"),
    (Kind.ERROR, r"Failed to allocate request for .{1,50}? on device ordinal"),
    (Kind.ERROR, r"(?:GPU:\d{1,3} in order to run .{1,80}?)?Dst tensor is not initialized"),
    (Kind.RETRY, r"(?:from device|unified memory; result): \w{3,4}_ERROR_O\w{10,12}(?:: out of)?"),
    # CuPy
    (Kind.ERROR, r"OutOfMemoryError: [Oo]ut of memory (?:allocating|to allocate)"),
    (Kind.ERROR, r"[Oo]ut of memory allocating [\d,]{1,30} bytes \(allocated so far"),
    # vLLM and SGLang
    (Kind.ERROR, r"Free memory on device .{1,40}? on startup is less than desired"),
    (Kind.ERROR, r"No available memory for the cache blocks"),
    (Kind.ERROR, r"To serve at least one request with .{1,80}? KV cache is needed"),
    (Kind.ERROR, r"is larger than the maximum number of tokens that can be stored in KV cache"),
    (Kind.ERROR, r"Not enough memory\. Please try to increase --mem-fraction-static"),
    # llama.cpp
    (Kind.ERROR, r"on device \d{1,3}: cudaMalloc failed: out of memory"),
    (Kind.ERROR, r"(?:failed|unable) to allocate (?:CUDA|ROCm)\d{1,3} buffer"),
    # ONNX Runtime
    (Kind.ERROR, r"Failed to allocate memory for requested buffer of size"),
    (Kind.ERROR, r"Available memory of \d{1,20} is smaller than requested bytes"),
    # NCCL and RCCL, which call their errors warnings
    (Kind.FATAL, r"(?:\[\d{1,3}\] [\w/.:]{1,60}?)?NCCL WARN \w{3,4} failure \d? 'out of memory"),
    (Kind.FATAL, r"Failed to CUDA (?:calloc|malloc)"),
    # cuBLAS, cuDNN and their kin
    (Kind.ERROR, r"(?:BLAS|BLASLT|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED"),
    (Kind.ERROR, r"CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    (Kind.ERROR, r"FFT_ALLOC_FAILED|RAND_STATUS_ALLOCATION_FAILED"),
    (Kind.ERROR, r"rocblas_status_memory_error|miopenStatusAllocFailed"),
    # Paddle
    (Kind.ERROR, r"Out of memory error on GPU"),
    # RAPIDS' allocator, RMM
    (Kind.ERROR, r"RMM failure at.{1,300}? Maximum pool size exceeded"),
    (Kind.STATUS, r"bad_alloc: out_of_memory|rmm::out_of_memory|RMM_ERROR_OUT_OF_MEMORY"),
    # TensorRT, whose builder logs the same error for a tactic that it can do without
    (Kind.RETRY, r"Error Code \d: OutOfMemory(?=(?s:.){0,600}? Skipping tactic)"),
    (Kind.ERROR, r"Error Code \d: OutOfMemory|\) - OutOfMemory Error in"),
    (Kind.ERROR, r"bytes\) could not be allocated(?=(?s:.){0,600}? not find any implementation)"),
    # transformers, when a quantized model does not fit
    (Kind.ERROR, r"dispatched on the CPU or the disk\. Make sure you have enough GPU RAM"),
    # The CUDA and HIP error, by its names and by its string
    (Kind.STATUS, r"CUDA_ERROR_OUT_OF_MEMORY|HIP_ERROR_OutOfMemory"),
    (Kind.STATUS, r"(?:cuda|hip)Error(?:MemoryAllocation|OutOfMemory)"),
    (
        Kind.STATUS,
        r"(?:CUDA|[Cc]uda|HIP|hip|ROCm|GPU|cuMem)(?:[Dd]river|[Rr]untime|M?[Aa]lloc|failed with)?"
        r"(?:[Ee]rror|failure|failed|assert)?[]:('\"\d)]{0,6} out of memory",
    ),
    (Kind.BARE, r"(?<!running)(?<!run) [Oo]ut of memory"),  # those two come in advice
    # Any program, in plain words
    (Kind.RETRY, rf"(?:{_SUPPOSING}|{_REMARK}){_TOO_SMALL}"),
    (Kind.ERROR, rf"{_TOO_SMALL}(?!.{{0,80}}?{_CARRIES_ON})"),
    (Kind.ERROR, rf"Error: {_TOO_SMALL}"),  # an exception does not carry on
    (Kind.ERROR, rf"(?:Error|ERROR|error): [\w-]{{0,40}}?(?i:{_NEEDS_VRAM})"),
)
WORDINGS = tuple((kind, pattern(text)) for kind, text in _TABLE)

# What else in its message changes the meaning of a wording.
NAMES_A_GPU = pattern(
    r"CUDA|[Cc]uda(?![:/\d-])|HIP|ROCm|GPU|NCCL|\.cu(?![a-z])",
    r"(?:cu|hip)(?:Mem|Malloc|Ctx|Device|Module|Stream|Launch|Graph|Init)",
)
NAMES_THE_HOST = pattern(
    r"on host|[Hh]ost memory|[Pp]inned|MallocHost|AllocHost|[Hh]ost_?(?:[Mm]alloc|Alloc|Register)",
    r"CPUAllocator|Kill(?:ed)? process|task \d{1,6}: Out",  # the last is Slurm's
)
PINS_MEMORY = pattern(r"\.pin_memory\(")  # the last frame of a traceback
WARNS = pattern(
    r"[Ww]arning[]:]|WARNING|^\[?W\d{4}|\[W:onnxruntime|: W (?:tensorflow|external)/",
    r"\[WARN\]|level=warn|[Ii]f you|[Tt]o (?:avoid|prevent)",
)

# Exceptions that do not mention memory, but are how its lack shows one level up.
SYMPTOM = pattern(
    r"No executable batch size|unhandled cuda error|ncclUnhandledCudaError",
    r"CUBLAS_STATUS|CUDNN_STATUS|Blas \w{1,20} launch failed|(?:BLAS|DNN) (?:support|library)",
    r"convolution algorithm|unable to find an engine|Unable to find a valid cuDNN",
    r"Graph execution error|Failed to (?:load model|create (?:llama_)?context)",
    r"[Ee]ngine build(?:ing)? failed|[Ff]ailed to (?:build|deserialize) \w{0,20} [Ee]ngine",
    # TensorRT returns None for an engine or a context that it could not make.
    r"'NoneType' object has no attribute '(?:serialize|create_execution_context|execute_)",
)
# Exceptions with which a parent or a peer notices that a process has gone.
AFTERMATH = pattern(
    r"ChildFailed|Process(?:Raised|Exited)Exception|CalledProcessError|SignalException",
    r"BrokenProcessPool|WorkerLost|TerminatedWorker|EngineDead|EngineGenerateError",
    r"Ray(?:Task|Actor)Error|ActorDied|WorkerCrashed|TuneError|TrainingFailed",
    r"Dist\w{0,10}Error|NCCL|[Gg]loo|Connection (?:closed|reset)|BrokenPipeError|EOFError",
    r"(?i:root cause|(?:see|errors?|logs?|trace) above|exit(?:ed with)? (?:code|status))",
    r"(?i:(?:worker|child|process|engine|rank|server|runner).{0,60}?"
    r"(?:died|dead|fail|exited|terminated|crashed))",
)
