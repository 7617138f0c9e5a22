"""Install the test hooks in every process, including Ray's and MLflow's, via PYTHONPATH."""

import sys

from portability_hooks import check_audit_event

from catalog.runtime.gc import reduce_gc_frequency

reduce_gc_frequency()
if sys.platform == "linux":
    sys.addaudithook(check_audit_event)
