import numpy as np
from opspec.expected import expect
from opspec.ops import OPS

x = np.float32([[0.1, 0.2, 0.3]])
y = expect(OPS["linear"], [x, x, None], {})["y"]
assert y.share_of_bound(x @ x.T) < 1 < y.share_of_bound(x @ x.T * np.float32(1.00001))
