"""Load torch late, and say plainly when it cannot drive this vendor's GPUs."""

from typing import Any, Literal

from keep_gpu.errors import UnavailableError
from keep_gpu.text import first_line


def load_torch(platform: Literal["CUDA", "ROCm"]) -> Any:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UnavailableError(f"PyTorch does not load: {first_line(error)}") from error
    build = "ROCm" if torch.version.hip else "CUDA" if torch.version.cuda else "CPU-only"
    if build != platform:
        raise UnavailableError(
            f"PyTorch {torch.__version__} is a {build} build; install a {platform} build"
        )
    return torch
