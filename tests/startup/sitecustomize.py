"""Runs first in each Python that a test starts, and keeps the garbage collector off what imports have built.

Walking torch's objects, during the import and again at exit, is a quarter of the time of a short program.
"""

import gc
import sys

BURST = 100  # Modules. Whatever a program makes after its last burst of imports is collected as usual.
frozen_modules = 0


def freeze_after_imports(phase, info, modules=sys.modules):
    global frozen_modules
    if phase == "stop" and len(modules) > frozen_modules + BURST:
        frozen_modules = len(modules)
        gc.freeze()


gc.callbacks.append(freeze_after_imports)
