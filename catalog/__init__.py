"""Images, labels, splits, preprocessed datasets and synthetic specimens.

Every other package imports this one first, so the environment variables below are set before any
library reads them.
"""

import os

# Idle threads would busy-wait, and on a loaded machine starve the thread that they wait for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
