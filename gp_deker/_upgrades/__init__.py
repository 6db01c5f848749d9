"""Reading pickles of formats 1 to 3, which name private classes and hold their attributes as they then were."""

from . import estimators as estimators
from . import kernels as kernels
from . import old_names

old_names.register()
