"""What makes a stage start sooner. It must come before the stage's imports, which are most of a short one."""

import gc
import os


def hasten() -> None:
    # Stages make few cycles, and the default pace spends more on a parsed vocabulary than parsing did.
    gc.set_threshold(200_000)
    # NumPy's idle threads would spin on the other cores for a tenth of a second. This is a power of two.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # The search for them reads a file of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "true")
