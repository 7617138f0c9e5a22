"""An audit rejects a label column without values before it reads any image."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse

from catalog.labels.items import TRAIN, Items
from catalog.labels.label_matrix import LabelColumn, LabelMatrix
from catalog.runtime.errors import UserError
from catalog.runtime.progress import NullProgress
from index.audit.checks import AuditInputs, run_audit_checks


@pytest.mark.parametrize("exclusive", [True, False])
@pytest.mark.parametrize("names", [(), ("red", "blue")])
def test_empty_label_column_is_rejected(names, exclusive):
    rows = np.arange(30)
    column = LabelColumn(name="colour", labels=names, exclusive=exclusive)
    present = sparse.csr_array((len(rows), len(names)), dtype=bool)
    labels = LabelMatrix((column,), present, np.zeros((len(rows), 1), bool))
    items = Items([f"{row}.png" for row in rows], labels, pa.table({}), rows, [TRAIN] * len(rows))
    with pytest.raises(UserError, match="Label column 'colour' is empty for every item"):
        run_audit_checks(AuditInputs(items, pytest.fail, False, pytest.fail), None, NullProgress())
