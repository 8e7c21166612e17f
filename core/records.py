"""Quick copies of arrays of records.

NumPy's indexing and `concatenate` copy records field by field, at up to 150 ns each. `take`, `compress` and `put` copy
them whole, in a twentieth of that. So code that handles a record for each chunk uses those, and `joined`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def joined(tables: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenates one or more arrays of the same kind of record."""
    dtype = tables[0].dtype
    assert all(table.dtype == dtype for table in tables)
    return np.concatenate([table.view(f"V{dtype.itemsize}") for table in tables]).view(dtype)
