"""Networks, losses, the training loop and export."""

import os

# Run operators that have no MPS kernel on the CPU. torch reads this variable at import time.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
