"""Each release's source, to run beside the current code."""

import atexit
import compileall
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support import ROOT

FIRST = "a2f9983057b94e8577774c9f9ba8423399cc105c"
SECOND = "102a3d665075a91a89987940935321f059fd3a18"
RELEASES = {"first": FIRST, "second": SECOND}


@functools.cache
def release_source(commit):
    """A folder for PYTHONPATH that lasts until exit, or `None` where the history is missing."""
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return None
    git = ["git", "-C", ROOT, "-c", f"safe.directory={ROOT}"]  # CI is root in another's checkout
    lookup = [*git, "rev-parse", "--quiet", "--verify", f"{commit}^{{commit}}"]
    if subprocess.run(lookup, stdout=subprocess.DEVNULL).returncode == 1:
        return None  # any other failure must not pass for a shallow clone, and raises below
    archive = subprocess.check_output([*git, "archive", commit, "src"])
    folder = Path(tempfile.mkdtemp(prefix="keep-gpu-release-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", folder], input=archive, check=True)
    compileall.compile_dir(folder, quiet=1)  # or each process may have to, for itself
    subprocess.run(["chmod", "-R", "u=rwX,go=rX", folder], check=True)  # for other users
    return folder / "src"
