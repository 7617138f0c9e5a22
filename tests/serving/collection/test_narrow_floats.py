"""NumPy floats as column values, through the Python API and the HTTP client."""

import numpy as np
import pyarrow as pa
import pytest

from eyespot.client.transport import encode_json
from serving.collection.filters import parse_conditions
from serving.collection.write.column_values import _normalise_value


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy_float_keeps_its_shortest_decimal_form(dtype):
    assert _normalise_value("blur", dtype(0.1)) == 0.1
    assert _normalise_value("blur", dtype("nan")) is None
    assert encode_json({"blur": dtype(0.1)}) == b'{"blur": 0.1}'
    assert encode_json(np.array([[0.1]], dtype)) == b"[[0.1]]"
    [condition] = parse_conditions({"blur": dtype(0.1)}, {"blur": pa.float64()}, ())
    assert condition.values == (0.1,)
