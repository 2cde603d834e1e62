"""keep-gpu, as if Ray had renamed some of its names: renamed.py MODULE.NAME,... ARGUMENT...

Only keep-gpu misses them. Ray's own code goes on finding them, as it would after a real rename.
"""

import importlib
import sys
from types import ModuleType

from keep_gpu.__main__ import main

GONE = sys.argv.pop(1).split(",")


class Renamed(ModuleType):
    def __getattribute__(self, name):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        module = super().__getattribute__("__name__")
        if asker.startswith("keep_gpu") and f"{module}.{name}" in GONE:
            raise AttributeError(name)
        return super().__getattribute__(name)


for path in GONE:
    importlib.import_module(path.rpartition(".")[0]).__class__ = Renamed
main()
